import pytest

from streamweir.providers.json_schema.validator import list_validation_errors

BACKTRACKING_PATTERN, NEAR_MATCH = "^(a+)+$", "a" * 5000 + "!"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"a": {"pattern": BACKTRACKING_PATTERN}}}, {"a": NEAR_MATCH}),
        (
            {"properties": {"a": {"$schema": DRAFT_7, "pattern": BACKTRACKING_PATTERN}}},
            {"a": NEAR_MATCH},
        ),
        (
            {"patternProperties": {BACKTRACKING_PATTERN: {}}, "additionalProperties": False},
            {NEAR_MATCH: 1},
        ),
        ({"patternProperties": {"^n": {"type": "integer"}}}, {"n": "one"}),
        ({"additionalProperties": {"type": "integer"}}, {"n": "one"}),
        (
            {"properties": {"a": {"uniqueItems": True}}},
            {"a": [{"n": n % 9999} for n in range(10000)]},
        ),
        ({"properties": {"a": {"items": [{"type": "string"}]}}}, {"a": [1]}),
        (
            {"$defs": {"n": {"type": "integer"}}, "properties": {"a": {"$ref": "#/$defs/n"}}},
            {"a": ""},
        ),
    ],
)
def test_error_is_found_without_backtracking_and_is_short(schema, arguments):
    (error,) = list_validation_errors(arguments, schema)

    assert "cannot be checked" not in error
    assert len(error) < 700


def test_unsupported_pattern_is_ignored():
    schema = {"properties": {"email": {"pattern": r"^(?!\.)\S+@\S+$"}}}

    assert list_validation_errors({"email": "a@example.com"}, schema) == []


def test_remote_reference_is_never_fetched(upstream):
    script = upstream.add_script(b"{}", name="/schema.json")

    (error,) = list_validation_errors({}, {"$ref": f"{upstream.url}/schema.json"})

    assert "never fetched" in error
    assert not script.requests


def test_recursive_and_exponential_schemas_hit_a_limit():
    exponential_definitions = {
        f"n{n}": {"allOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 2} for n in range(40)
    }

    for schema in (
        {"$ref": "#"},
        {"$defs": exponential_definitions | {"n40": {}}, "$ref": "#/$defs/n0"},
    ):
        assert "cannot be checked" in list_validation_errors({}, schema)[0]
