"""Checks Converse bodies against botocore's service model, and Interactions' with its SDK."""

import base64
import copy
import re
from functools import cache


@cache
def _load_converse_shape():
    from botocore.loaders import Loader
    from botocore.model import ServiceModel

    service = ServiceModel(Loader().load_service_model("bedrock-runtime", "service-2"))
    return service.operation_model("ConverseStream").input_shape


def check_converse_body(body):
    from botocore.validate import ParamValidator

    report = ParamValidator().validate({"modelId": "model", **body}, _load_converse_shape())
    assert not report.has_errors(), report.generate_report()
    _check_constraints(body, _load_converse_shape())
    _check_converse_conversation(body)


def _check_constraints(value, shape):
    """botocore's validator leaves enums, patterns, maximums and base64 to the service."""
    limits = shape.metadata
    if shape.type_name == "structure" and not shape.is_document_type:
        for name, member in value.items():
            _check_constraints(member, shape.members[name])
    elif shape.type_name == "list":
        for item in value:
            _check_constraints(item, shape.member)
    elif shape.type_name == "blob":
        base64.b64decode(value, validate=True)
    elif shape.type_name == "string":
        assert value in limits.get("enum", [value]), f"{value} is not a {shape.name}"
        assert re.fullmatch(limits.get("pattern", "(?s).*"), value), f"invalid {shape.name}"
    if "max" in limits:
        assert (value if isinstance(value, int | float) else len(value)) <= limits["max"]


def _check_converse_conversation(body):
    """The rules that Bedrock enforces, but that its service model does not state."""
    messages, document_names, pending_ids = body["messages"], [], []
    for index, message in enumerate(messages):
        assert message["role"] == ("user", "assistant")[index % 2], "the roles do not alternate"
        assert message["content"], "a message is empty"
        members = {}
        for block in message["content"]:
            ((name, value),) = block.items()
            members.setdefault(name, []).append(value)
        assert all(text.strip() for text in members.get("text", ())), "a text is blank"
        assert "text" in members or "document" not in members, "a document has no text beside it"
        assert "toolUse" not in members or "toolConfig" in body, "a call needs a toolConfig"
        results = members.get("toolResult", ())
        if message["role"] == "user":
            assert [result["toolUseId"] for result in results] == pending_ids
        pending_ids = [
            call["toolUseId"] for call in members.get("toolUse", ()) if "type" not in call
        ]
        blocks = [*message["content"], *(item for result in results for item in result["content"])]
        document_names += [block["document"]["name"] for block in blocks if "document" in block]
    assert not pending_ids, "a call has no result"
    assert len(set(document_names)) == len(document_names), "a document name is repeated"
    assert all(re.fullmatch(r"([A-Za-z0-9()\[\]-]+ ?)+", name) for name in document_names)


def check_interactions_body(body):
    """The SDK's models accept unknown members and values, so the parsed request is inspected."""
    from google.genai._gaos.types.interactions import CreateModelInteraction

    body = copy.deepcopy(body)
    for step in body["input"]:
        # The API accepts a call's signature, which the SDK's type lacks.
        if step["type"] == "function_call" and "signature" in step:
            base64.b64decode(step.pop("signature"), validate=True)
    request = CreateModelInteraction.model_validate(body)
    _check_known_values(request)
    assert _is_subset(body, request.model_dump(mode="json", by_alias=True)), "a field is unknown"
    assert body["store"] is False


def _check_known_values(value):
    assert not re.match("Unknown|Unrecognized", type(value).__name__), value
    if isinstance(value, list):
        for item in value:
            _check_known_values(item)
    elif hasattr(type(value), "model_fields"):
        assert not value.model_extra, f"unknown fields: {value.model_extra}"
        for name in value.model_fields_set - {"model"}:
            _check_known_values(vars(value)[name])


def _is_subset(value, parsed):
    if isinstance(value, dict):
        return all(name in parsed and _is_subset(value[name], parsed[name]) for name in value)
    if isinstance(value, list):
        return len(value) == len(parsed) and all(map(_is_subset, value, parsed))
    return value == parsed
