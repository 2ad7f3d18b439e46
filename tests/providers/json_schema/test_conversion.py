import copy
import json
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from streamweir.common.errors import GatewayError
from tests.support.request_factory import (
    CHAT,
    CLAUDE,
    CONVERSE,
    GEMINI,
    GPT,
    INTERACTIONS,
    ONE_MODEL_PER_API,
    build_provider_body,
    get_rejection_message,
    prepare_request,
)


class Size(StrEnum):
    SMALL = "small"
    LARGE = "large"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    size: Size = Field(Size.SMALL, description="When grown.")


class Owner(BaseModel):
    # These property names are also keywords, and must not be converted.
    title: str = Field(min_length=1)
    const: datetime | None = None
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    position: tuple[float, float]


class Tree(BaseModel):
    children: list["Tree"]


class Scores(BaseModel):
    by_name: dict[str, int]


class Anything(BaseModel):
    value: Any


def make_closed_object(**properties):
    required = list(properties)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


STRING = {"type": "string"}
OWNER = {
    "title": "Dr",
    "const": None,
    "pets": [{"kind": "cat", "lives": 9}, {"kind": "dog", "size": "large"}],
    "position": [1.5, 2],
}
# As zod-to-json-schema writes a named schema with a shared part, and zod 4 an integer.
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "$ref": "#/definitions/Order",
    "definitions": {
        "Order": make_closed_object(
            kind={"type": "string", "const": "order"},
            note={"type": ["string", "null"]},
            home=make_closed_object(city=STRING),
            work={"$ref": "#/definitions/Order/properties/home", "description": "By day."},
            tag={"anyOf": [{"not": {}}, STRING]},
            pair={"type": "array", "items": [STRING, {"type": "number"}], "minItems": 2},
            both={"allOf": [make_closed_object(a=STRING), make_closed_object(b=STRING)]},
            count={"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1},
            old={"type": "string", "nullable": True},
        )
    },
}
ORDER = {
    "kind": "order",
    "note": None,
    "home": {"city": "Oslo"},
    "work": {"city": "Bergen"},
    "tag": "t",
    "pair": ["a", 1],
    "both": {"a": "a", "b": "b"},
    "count": 1,
    "old": None,
}
EXAMPLES = [
    (Owner.model_json_schema(), OWNER, [{"pets": [{"kind": "fish"}]}, {"const": 5}]),
    (ZOD, ORDER, [{"kind": "other"}, {"work": {"city": 1}}, {"both": {"a": "a"}}, {"tag": 1}]),
]
UNSUPPORTED_KEYWORDS = {
    CLAUDE: {"oneOf", "minimum", "maximum", "minLength", "maxItems", "prefixItems"},
    GPT: {"oneOf", "default", "minLength", "prefixItems"},
    CHAT: {"oneOf", "default", "minLength", "prefixItems"},
    GEMINI: {"const", "default", "minLength"},
}
# These APIs serve the same models as two others, so their schemas have the same dialect.
VENDOR_MODELS = {CONVERSE: CLAUDE, INTERACTIONS: GEMINI}


def find_nested_value(value, keys):
    """Breadth-first search for the first value under any of `keys`."""
    pending = [value]
    for node in pending:
        if isinstance(node, dict) and (present := node.keys() & keys):
            return node[present.pop()]
        pending += (
            node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        )
    raise AssertionError(f"none of {keys} was sent")


def convert_as_output_schema(model, schema):
    converted = find_nested_value(
        build_provider_body(model, outputSchema=schema), {"schema", "responseJsonSchema"}
    )
    return json.loads(converted) if model == CONVERSE else converted


def convert_as_tool_schema(model, schema, **fields):
    converted = build_provider_body(model, tools=[{"name": "t", "parameters": schema, **fields}])
    return find_nested_value(
        converted, {"input_schema", "parameters", "parametersJsonSchema", "json"}
    )


def convert_as_strict_tool_schema(model, schema):
    return convert_as_tool_schema(model, schema, strict=True)


def iter_nodes(schema):
    yield schema
    named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    listed = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("prefixItems", ())]
    for child in [*named, *listed, *filter(None, [schema.get("items")])]:
        yield from iter_nodes(child)


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
@pytest.mark.parametrize(
    "convert", [convert_as_output_schema, convert_as_tool_schema, convert_as_strict_tool_schema]
)
@pytest.mark.parametrize(("schema", "valid", "invalid_overrides"), EXAMPLES)
def test_converted_schema_accepts_and_rejects_the_same_values(
    model, convert, schema, valid, invalid_overrides
):
    converted = convert(model, schema)

    Draft202012Validator.check_schema(converted)
    assert converted["type"] == "object"
    assert not {"$schema", "$ref", "definitions"} & converted.keys()
    Draft202012Validator(converted).validate(valid)
    assert not any(
        Draft202012Validator(converted).is_valid(valid | override) for override in invalid_overrides
    )


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
@pytest.mark.parametrize("schema", [example[0] for example in EXAMPLES])
def test_output_schema_conforms_to_the_provider_dialect(model, schema):
    converted, model = convert_as_output_schema(model, schema), VENDOR_MODELS.get(model, model)

    for node in iter_nodes(converted):
        assert not node.keys() & (UNSUPPORTED_KEYWORDS[model] | {"discriminator", "allOf", "not"})
        if "$ref" in node:
            assert list(node) == ["$ref"]
            assert node["$ref"].rpartition("/")[0] == "#/$defs"
        if node.get("type") == "object" and model != GEMINI:
            assert node["additionalProperties"] is False
            assert model == CLAUDE or node["required"] == list(node["properties"])


def test_a_pydantic_tool_schema_reaches_claude_as_it_is():
    assert convert_as_tool_schema(CLAUDE, Owner.model_json_schema()) == Owner.model_json_schema()


def test_a_limit_that_cannot_be_enforced_is_described_and_reported():
    prepared = prepare_request(CLAUDE, outputSchema=Cat.model_json_schema())

    lives = find_nested_value(prepared.body, {"lives"})
    assert json.loads(lives["description"]) == {"minimum": 0, "maximum": 9}
    assert prepared.warnings[0].endswith("not enforced: maximum, minimum.")


def test_gemini_gets_an_optional_property_in_each_reference_cycle():
    term = {"$ref": "#/$defs/Term"}
    definitions = {
        "Term": {"anyOf": [{"$ref": "#/$defs/Sum"}, STRING]},
        "Sum": make_closed_object(name=STRING, terms={"type": "array", "items": term}),
    }

    prepared = prepare_request(
        GEMINI, outputSchema=make_closed_object(term=term) | {"$defs": definitions}
    )

    schema = prepared.body["generationConfig"]["responseJsonSchema"]
    assert (schema["required"], schema["$defs"]["Sum"]["required"]) == (["term"], ["name"])
    assert prepared.warnings[0].endswith("became optional: terms.")


def test_openai_requiring_an_optional_property_is_reported():
    [warning] = prepare_request(GPT, outputSchema=Dog.model_json_schema()).warnings

    assert "optional properties became required" in warning


@pytest.mark.parametrize(
    ("model", "schema", "cause"),
    [
        (CLAUDE, Tree.model_json_schema(), "recursion at #/$defs/Tree"),
        (CLAUDE, make_closed_object(next={"$ref": "#"}), "recursion"),
        (CLAUDE, Scores.model_json_schema(), "free-form keys at #/properties/by_name"),
        (GPT, Scores.model_json_schema(), "free-form keys"),
        (GPT, Anything.model_json_schema(), "any type at #/properties/value"),
        (GPT, {"type": "array", "items": STRING}, "not a single object"),
        (GEMINI, make_closed_object(a={"not": STRING}), "`not`"),
        (
            GEMINI,
            make_closed_object(a={"$ref": "https://example.com/a.json"}),
            "unresolvable `$ref`",
        ),
        (GEMINI, {"$ref": "#"}, "cycle that contains no schema"),
        (GEMINI, {"properties": ["a"]}, "malformed `properties`"),
        ("deepseek/deepseek-flash", make_closed_object(), "cannot enforce a schema"),
    ],
)
def test_unenforceable_structure_is_rejected(model, schema, cause):
    message = get_rejection_message(model, outputSchema=schema)

    assert message.startswith("`outputSchema`")
    assert cause in message
    assert convert_as_tool_schema(model, schema)["type"] == "object"


@pytest.mark.parametrize(
    ("model", "model_class", "value"),
    [
        (GPT, Tree, {"children": [{"children": []}]}),
        (GEMINI, Scores, {"by_name": {"a": 1}}),
        ("vllm/any", Anything, {"value": [1]}),
    ],
)
def test_schema_that_one_provider_rejects_is_sent_to_another(model, model_class, value):
    assert Draft202012Validator(
        convert_as_output_schema(model, model_class.model_json_schema())
    ).is_valid(value)


def test_gemini_2_rejects_an_output_schema_with_tools():
    fields = {"outputSchema": make_closed_object(), "tools": [{"name": "t"}]}

    assert "while it has `tools`" in get_rejection_message("gemini/gemini-2.5-pro", **fields)


def test_a_union_at_a_tools_root_becomes_one_object_unless_it_is_strict():
    branches = {
        "A": make_closed_object(kind={"const": "a"}, x=STRING),
        "B": make_closed_object(kind={"const": "b"}),
    }
    union = {"oneOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}], "$defs": branches}

    converted = convert_as_tool_schema(CLAUDE, union)

    assert "oneOf" not in converted
    assert converted["required"] == ["kind"]
    assert converted["properties"] == {
        "kind": {"anyOf": [{"const": "a"}, {"const": "b"}]},
        "x": STRING,
    }
    strict = [{"name": "t", "parameters": union, "strict": True}]
    assert "leave out `strict`" in get_rejection_message(CLAUDE, tools=strict)


@pytest.mark.parametrize("schema", [None, {}, {"type": "object"}])
def test_a_tool_may_have_no_parameters(schema):
    assert convert_as_tool_schema(GPT, schema) == {"type": "object", "properties": {}}
    assert convert_as_strict_tool_schema(GPT, schema) == make_closed_object()


def test_exponential_reference_expansion_is_rejected():
    def make_definition(level):
        inherited = {"allOf": [{"$ref": f"#/$defs/{level + 1}"}, {"type": "object"}]}
        return make_closed_object(a=inherited, b=inherited)

    definitions = {str(level): make_definition(level) for level in range(30)} | {
        "30": make_closed_object()
    }

    message = get_rejection_message(GPT, outputSchema={"$ref": "#/$defs/0", "$defs": definitions})

    assert "exceeds the size limit" in message


def test_exponential_tuple_description_is_rejected():
    schema = STRING | {"description": "long " * 2000}
    for _ in range(40):
        schema = {"type": "array", "prefixItems": [schema]}

    assert "exceeds the size limit" in get_rejection_message(
        GPT, outputSchema=make_closed_object(nested=schema)
    )


def test_schemas_over_the_size_limit_are_rejected():
    tools = [
        {"name": f"t{index}", "parameters": {"description": "x" * 2**20}} for index in range(5)
    ]

    assert "4194304 bytes" in get_rejection_message(GPT, tools=tools, code="too_large")


KEYWORDS = """type properties required items prefixItems additionalProperties additionalItems anyOf
    oneOf allOf $ref $defs enum const nullable description format minItems pattern default a"""
leaves = st.sampled_from(
    [True, False, None, 1, "object", "array", "string", "a", "#", "#/$defs/a", "#/properties/a"]
)
keys = st.sampled_from(KEYWORDS.split())
json_values = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(schema=st.dictionaries(keys, json_values, max_size=4))
def test_any_json_schema_is_sent_or_rejected_and_never_mutated(schema):
    original = copy.deepcopy(schema)
    for model in (CLAUDE, GPT, GEMINI):
        prepare_request(model, tools=[{"name": "t", "parameters": schema}], checked=False)
        try:
            prepare_request(model, outputSchema=schema, checked=False)
        except GatewayError as error:
            outcome = error.info.code
        else:
            outcome = "sent"
        assert outcome in ("sent", "invalid_request")
    assert schema == original
