"""Invalid keyword values, and patterns that a provider's validator rejects."""

import json
import re
import sys
from graphlib import TopologicalSorter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from streamweir.providers.json_schema import converter
from streamweir.providers.json_schema.keywords import KEYWORD_TYPES
from streamweir.providers.json_schema.patterns import is_portable_pattern
from tests.providers.json_schema.test_conversion import (
    STRING,
    convert_as_output_schema,
    convert_as_strict_tool_schema,
    convert_as_tool_schema,
)
from tests.support import schema_generators
from tests.support.request_factory import (
    CHAT,
    CLAUDE,
    GEMINI,
    GPT,
    ONE_MODEL_PER_API,
    get_rejection_message,
    prepare_request,
)
from tests.support.schema_generators import make_object, make_reference, make_root

CONVERTERS = [convert_as_tool_schema, convert_as_strict_tool_schema, convert_as_output_schema]
UNPORTABLE_PATTERNS = [
    r"^(?!__.*__$)[^\p{Cc}\p{Cf}\\./[\]]{1,200}$",
    r"\P{L}",
    r"\pL",
    r"\\\p{L}",
    r"(?<year>\d{4})",
    r"\u{1F600}",
    r"\cJ",
    r"[^]",
    r"^[\w-.]+$",
    r"[[:alpha:]]",
    r"(?<=a+)b",
    r"a{99999999999999999999}",
    "(",
    r"^[^\0]*$",
    "[z-a]",
    r"[\x7f-\t]",
    r"[a\]",
]
PORTABLE_PATTERNS = [r"^\\p{2}$", r"^[a-z]+\d{2,}$", r"^--[a-z-]+$", r"\\b\(?=", r"[\[\]]"]


def nest_schema(leaf):
    item = {"anyOf": [make_reference("Leaf"), {"type": "null"}]}
    return make_object({"rows": {"type": "array", "items": item}}) | {"$defs": {"Leaf": leaf}}


@pytest.mark.parametrize("model", [GPT, CHAT])
@pytest.mark.parametrize("convert", CONVERTERS)
def test_an_unportable_pattern_moves_into_the_description(model, convert):
    for pattern in UNPORTABLE_PATTERNS:
        leaf = convert(model, nest_schema(STRING | {"pattern": pattern}))["$defs"]["Leaf"]

        assert leaf.keys() == {"type", "description"}, pattern
        assert json.loads(leaf["description"]) == {"pattern": pattern}


@pytest.mark.parametrize("model", [GPT, CLAUDE])
@pytest.mark.parametrize("convert", CONVERTERS)
def test_a_portable_pattern_is_kept(model, convert):
    for pattern in PORTABLE_PATTERNS:
        leaf = STRING | {"pattern": pattern}

        assert convert(model, nest_schema(leaf))["$defs"]["Leaf"] == leaf


def test_a_non_strict_tool_keeps_the_patterns_that_its_provider_accepts():
    for model, pattern in [(CLAUDE, r"\p{L}"), ("vllm/any", r"\p{L}"), (GPT, "^(?!x)")]:
        schema = make_object({"name": STRING | {"pattern": pattern}})

        assert convert_as_tool_schema(model, schema) == schema


@pytest.mark.parametrize("model", ["messages/glm-5.3", "anthropic/deepseek-v4-flash"])
def test_an_unportable_pattern_is_not_sent_to_another_vendors_messages_endpoint(model):
    schema = make_object({"name": STRING | {"pattern": UNPORTABLE_PATTERNS[0]}})

    assert convert_as_tool_schema(model, schema)["properties"]["name"].keys() == {
        "type",
        "description",
    }
    assert convert_as_tool_schema("messages/us.anthropic.claude-sonnet-5-6-v1:0", schema) == schema


def test_a_pattern_is_removed_from_a_schema_that_cannot_be_normalized():
    schema = make_object({"a": {"$ref": "other.json"}, "b": {"pattern": r"\p{L}", "enum": None}})

    assert convert_as_tool_schema(GPT, schema)["properties"]["b"].keys() == {"description"}


def test_removing_a_property_pattern_does_not_forbid_its_properties():
    patterns = {r"^\p{L}+$": STRING, r"^\d$": {"type": "integer"}}
    labels = {"type": "object", "patternProperties": patterns, "additionalProperties": False}

    converted = convert_as_tool_schema(GPT, make_object({"labels": labels}))["properties"]["labels"]

    assert list(converted["patternProperties"]) == [r"^\d$"]
    assert Draft202012Validator(converted).is_valid({"größe": "x"})


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
def test_property_names_and_literal_values_are_not_keywords(model):
    literal = {"pattern": r"\p{L}", "required": None, "type": 5}
    options = {"type": "object", "default": literal, "enum": [literal], "examples": [literal]}
    schema = make_object({"pattern": STRING, "required": {"default": None}, "properties": options})

    assert convert_as_tool_schema(model, schema) == schema


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
@pytest.mark.parametrize("convert", CONVERTERS)
@pytest.mark.parametrize(
    ("invalid", "equivalent"),
    [
        *(
            ({"properties": {"a": STRING}, "required": value}, {"properties": {"a": STRING}})
            for value in (None, True, False, {})
        ),
        ({"properties": {"a": STRING}, "required": "a"}, make_object({"a": STRING})),
        ({"properties": {"a": STRING}, "required": ["a", None, "a"]}, make_object({"a": STRING})),
        ({"properties": {"a": STRING | {"required": True}}}, make_object({"a": STRING})),
        ({"properties": {"a": "string"}}, {"properties": {"a": STRING}}),
        ({"properties": None}, {"properties": {}}),
        (
            {"properties": [], "additionalProperties": "false"},
            {"properties": {}} | {"additionalProperties": False},
        ),
        (STRING | dict.fromkeys(KEYWORD_TYPES.keys() - {"type"}), STRING),
        ({"type": ["STRING", None], "description": 5}, {"type": ["string", "null"]}),
        ({"type": "int", "maximum": "9"}, {"type": "integer", "maximum": 9}),
        (
            {"type": "number", "minimum": 0, "exclusiveMinimum": True, "exclusiveMaximum": False},
            {"type": "number", "exclusiveMinimum": 0},
        ),
    ],
)
def test_an_invalid_keyword_is_repaired(model, convert, invalid, equivalent):
    actual, expected = (nest_schema({"type": "object"} | leaf) for leaf in (invalid, equivalent))

    assert convert(model, actual) == convert(model, expected)


def test_a_definition_under_an_unknown_keyword_is_repaired():
    schema = make_object({"a": {"$ref": "#/components/A"}})
    schema["components"] = {"A": STRING | {"required": None}}

    assert convert_as_tool_schema(GPT, schema)["$defs"] == {"A": STRING}


def test_an_ambiguous_value_is_dropped_from_a_tool_and_rejected_when_enforced():
    schema = make_object({"a": {"type": "integer", "minimum": "low"}})

    assert convert_as_tool_schema(GPT, schema) == make_object({"a": {"type": "integer"}})
    assert "malformed `minimum` at #/properties/a" in get_rejection_message(
        GPT, outputSchema=schema
    )


# `dependencies` and `dependentRequired` hold lists of names, and the others have a URI syntax.
KEYWORDS = sorted(KEYWORD_TYPES.keys() - {"dependencies", "dependentRequired", "$id", "$anchor"})
KEYS = st.sampled_from([*KEYWORDS, *["properties", "required", "type", "items"] * 8])
VALUES = st.recursive(
    st.sampled_from([None, True, False, -1, 2, 0.5, "3", "object", "array", "x", "#", r"\p{L}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=10,
)


@settings(max_examples=300)
@given(schema=st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_tool_schema_reaches_openai_as_a_valid_schema(schema):
    Draft202012Validator.check_schema(
        converter.convert_tool_schema(msgspec.json.encode(schema), "openai")
    )


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*r"\[]()^-&|?<=*{}p1a", "(?<=", "(?i)"]), max_size=8).map("".join))
@pytest.mark.filterwarnings("error")
def test_a_portable_pattern_compiles_without_a_warning(pattern):
    assert not is_portable_pattern(pattern) or re.compile(pattern)


@given(st.lists(st.sampled_from([*"az-^é", r"\w", r"\]", r"\n", r"\x7f", r"\u0100", r"\p"])))
def test_a_character_class_is_portable_if_it_compiles(members):
    pattern = f"[{''.join(members)}]".replace("--", "-a")
    try:
        re.compile(pattern)
    except re.error:
        assert not is_portable_pattern(pattern)
    else:
        assert is_portable_pattern(pattern)


@given(st.lists(st.lists(st.integers(0, 5), max_size=3), min_size=6, max_size=6))
def test_gemini_gets_no_cycle_of_required_properties(successors):
    definitions = {
        f"d{index}": make_object({f"d{target}": make_reference(f"d{target}") for target in targets})
        for index, targets in enumerate(successors)
    }

    converted = convert_as_output_schema(GEMINI, make_root(definitions))

    def find_reachable(start):
        reachable = {start}
        for _ in definitions:
            reachable.update(*[definitions[name]["required"] for name in reachable])
        return reachable

    TopologicalSorter(
        {name: definition["required"] for name, definition in converted["$defs"].items()}
    ).prepare()
    assert converted["required"] == ["start"]
    for name, definition in converted["$defs"].items():
        for optional in definition["properties"].keys() - definition["required"]:
            assert name in find_reachable(optional)


def test_gemini_accepts_a_schema_with_thousands_of_cycles():
    prepared = prepare_request(
        GEMINI, outputSchema=schema_generators.make_many_cycles(2000), checked=False
    )

    definitions = prepared.body["generationConfig"]["responseJsonSchema"]["$defs"]
    assert sum(len(definition["required"]) for definition in definitions.values()) == 1999


def count_executed_lines(convert, text, dialect):
    line_count = 0

    def trace_line(*_):
        nonlocal line_count
        line_count += 1
        return trace_line

    previous_tracer = sys.gettrace()
    sys.settrace(trace_line)
    try:
        convert(text, dialect)
    except converter.UnsupportedSchemaError:
        pass
    finally:
        sys.settrace(previous_tracer)
    return line_count


@pytest.mark.parametrize("generate", schema_generators.GENERATORS)
@pytest.mark.parametrize(
    ("convert", "dialect"),
    [
        (converter.convert_tool_schema, "openai"),
        (converter.convert_strict_schema, "gemini"),
        (converter.convert_strict_schema, "anthropic"),
    ],
)
def test_conversion_work_is_bounded_per_byte(generate, convert, dialect):
    text = msgspec.json.encode(generate(600))

    assert 0 < count_executed_lines(convert, text, dialect) < 30 * len(text)
