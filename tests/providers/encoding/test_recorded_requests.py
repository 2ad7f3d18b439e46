"""Compares encoded bodies with recorded requests from the `SHARED_CORPUS` directory."""

import itertools
import json
import os
from pathlib import Path

import pytest
from pydantic.alias_generators import to_camel

from tests.providers.encoding.test_request_bodies import build_conversation
from tests.support.request_factory import (
    ONE_MODEL_PER_API,
    PDF,
    build_provider_body,
    build_target,
    build_user_message,
)

CORPUS = os.environ.get("SHARED_CORPUS")
pytestmark = pytest.mark.skipif(not CORPUS, reason="SHARED_CORPUS is not set")

# These fields contain arbitrary client JSON.
_OPAQUE_FIELDS = {"inputSchema", "parameters", "parametersJsonSchema", "args", "response"}
# Features that no recorded request has. The SDKs' types validate these fields.
UNRECORDED_FEATURES = {
    "anthropic-messages": """
        adaptive.display:str adaptive.type:str body.cacheControl:dict body.system:str
        ephemeral.ttl:str
    """,
    "openai-responses": """
        assistant.content:str assistant.id:str assistant.phase:str assistant.status:str
        assistant.type:str developer.content:str developer.role:str input_text.text:str
        input_text.type:str output_text.annotations:list user.content:list
        assistant>function_call developer>user function_call>function_call user>assistant
        function_call_output>function_call_output function_call_output>user
    """,
    "google-generative-ai": "systemInstruction.parts:list",
    "openai-chat": "user>user",
    "google-interactions": """
        generationConfig.thinkingSummaries:str image.data:str image.mimeType:str
        model_output.content:list model_output.type:str thought.summary:list
        function_call>function_call function_result>function_result function_result>user_input
        model_output>function_call thought>model_output user_input>model_output
    """,
    "bedrock-converse": "adaptive.display:str",
}


def collect_fields(value, object_type="body"):
    """Each field with its JSON type, under the type or role of the object that holds it."""
    if isinstance(value, list):
        return {field for item in value for field in collect_fields(item, object_type)}
    if not isinstance(value, dict):
        return set()
    object_type, fields = value.get("role") or value.get("type") or object_type, set()
    for name, child in value.items():
        # Gemini accepts snake_case and camelCase.
        name = to_camel(name)
        fields.add(f"{object_type}.{name}:{type(child).__name__}")
        if name not in _OPAQUE_FIELDS and (object_type, name) != ("tool_use", "input"):
            fields |= collect_fields(child, name)
    return fields


def collect_turn_pairs(body):
    """The pairs of consecutive turn types."""
    turns = body.get("messages") or body.get("input") or body["contents"]
    turn_types = [turn.get("role") or turn["type"] for turn in turns]
    return {f"{previous}>{current}" for previous, current in itertools.pairwise(turn_types)}


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
def test_a_conversation_from_any_api_has_the_structure_of_accepted_requests(model):
    api = build_target(model).provider.api
    directory = Path(CORPUS, "requests", api)
    directory = directory if directory.exists() else Path(CORPUS, "../cases/requests", api)
    paths = sorted(directory.glob("*.json"))
    recorded_bodies = [json.loads(path.read_text(encoding="utf-8"))["body"] for path in paths]
    encoded_bodies = [
        build_provider_body(model, **build_conversation(source)) for source in ONE_MODEL_PER_API
    ]
    encoded_bodies.append(
        build_provider_body(model, messages=[build_user_message("Read this.", PDF)])
    )

    def collect_features(bodies):
        return {
            feature
            for body in bodies
            for feature in collect_fields(body) | collect_turn_pairs(body)
        }

    assert recorded_bodies
    assert collect_features(encoded_bodies) - collect_features(recorded_bodies) <= set(
        UNRECORDED_FEATURES[api].split()
    )
