"""OpenAI rejects `reasoning.summary` for organizations that are not verified."""

import pytest

from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.server import parse_events
from tests.support.upstream import build_error_reply

API = "openai-responses"
NOT_VERIFIED = {
    "message": "Your organization must be verified to generate reasoning summaries.",
    "type": "invalid_request_error",
    "param": "reasoning.summary",
    "code": "unsupported_value",
}


@pytest.fixture
def unverified_script(upstream):
    def build_reply(received):
        if received.body["reasoning"].get("summary"):
            return build_error_reply(400, {"error": NOT_VERIFIED})
        return build_stream_body(API, TextSpec("Hi."))

    return upstream.add_script(build_reply, api=API)


def get_summaries(script):
    return [received.body["reasoning"].get("summary") for received in script.requests]


def test_the_default_is_dropped_after_one_rejection_for_that_model_alone(
    gateway, unverified_script, upstream
):
    verified_script = upstream.add_script(build_stream_body(API, TextSpec("Hi.")), api=API)

    for script in (unverified_script, unverified_script, verified_script):
        assert gateway.fetch_events(script.model, reasoning="high")[-1]["type"] == "done"

    assert get_summaries(unverified_script) == ["auto", None, None]
    assert get_summaries(verified_script) == ["auto"]


def test_a_compatible_route_and_a_session_succeed_too(gateway, unverified_script, upstream):
    body = {"model": unverified_script.model, "input": "Hi", "reasoning": {"effort": "high"}}
    assert gateway.http.post("/v1/responses", json=body).json()["status"] == "completed"

    options = {
        "model": upstream.add_script(*unverified_script.replies, api=API).model,
        "reasoning": "high",
    }
    session_id = gateway.http.post("/v1/sessions", json=options).json()["id"]
    run = gateway.http.post(f"/v1/sessions/{session_id}/prompt", json={"prompt": "Hi"})
    assert parse_events(run.content)[-1]["status"] == "completed"


def test_a_summary_that_the_client_asked_for_is_never_dropped(gateway, unverified_script):
    gateway.fetch_events(unverified_script.model, reasoning="high")
    reasoning = {"effort": "high", "summary": "detailed"}

    response = gateway.http.post(
        "/v1/responses",
        json={"model": unverified_script.model, "input": "Hi", "reasoning": reasoning},
    )

    assert response.status_code == 400
    assert get_summaries(unverified_script) == ["auto", None, "detailed"]
