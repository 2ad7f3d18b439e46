"""Replays provider responses through a gateway, and validates each frame against the schemas."""

import json
import os
from pathlib import Path

import pytest

from tests.support.openapi_document import get_schema_validator
from tests.support.response_builders import FIXTURES_DIRECTORY
from tests.support.upstream import Reply, build_error_reply

CORPUS_DIRECTORY = Path(os.environ.get("SHARED_CORPUS", "absent"))
STREAM_PATHS = sorted([*FIXTURES_DIRECTORY.glob("*/*.sse"), *CORPUS_DIRECTORY.glob("*/*/*.sse")])
ERROR_PATHS = sorted(CORPUS_DIRECTORY.glob("errors/*/*.json"))


def load_reply(path):
    case = json.loads(path.with_suffix(".json").read_bytes())
    if path.suffix == ".json":
        body = case["body"]
        return build_error_reply(case["status"], body.encode() if isinstance(body, str) else body)
    http = case.get("http", {})
    return Reply(path.read_bytes(), status=http.get("status", 200), headers=http.get("headers"))


@pytest.mark.parametrize(
    "path", STREAM_PATHS + ERROR_PATHS, ids=lambda path: "/".join(path.parts[-3:])
)
def test_every_event_chunk_and_final_body_matches_its_schema(gateway, upstream, path):
    model = upstream.add_script(load_reply(path), api=path.parent.name).model

    events = gateway.fetch_events(model, partialArguments=True)
    chunks = gateway.fetch_events(model, format="chunks")
    complete_response = gateway.post(model, "/v1/complete")

    assert (events[0]["type"], chunks[-1]["type"]) == ("start", "finish")
    for name, values in [
        ("Event", events),
        ("StreamChunk", chunks),
        (
            "AssistantMessage" if complete_response.is_success else "ErrorBody",
            [complete_response.json()],
        ),
        ("Message", [events[-1]["message"]]),
    ]:
        for value in values:
            get_schema_validator(name, closed=True).validate(value)
