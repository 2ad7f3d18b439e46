"""Loads the committed OpenAPI document, and builds validators from its schemas."""

import json
from functools import cache
from pathlib import Path

from jsonschema_rs import Draft202012Validator

DOCUMENT_PATH = Path(__file__).parents[2] / "openapi" / "openapi.json"
DOCUMENT = json.loads(DOCUMENT_PATH.read_bytes())
SCHEMAS = DOCUMENT["components"]["schemas"]
OPERATIONS = {
    (method.upper(), path): operation
    for path, methods in DOCUMENT["paths"].items()
    for method, operation in methods.items()
}


def build_validator(schema, *, closed=False):
    """With `closed`, unknown fields are rejected, which detects undocumented fields."""
    extra = {"additionalProperties": False} if closed else {}
    definitions = {
        name: definition | extra if "properties" in definition else definition
        for name, definition in SCHEMAS.items()
    }
    return Draft202012Validator({**schema, "components": {"schemas": definitions}})


@cache
def get_schema_validator(name, *, closed=False):
    return build_validator({"$ref": f"#/components/schemas/{name}"}, closed=closed)
