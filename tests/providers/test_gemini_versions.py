"""A Gemini model may exist only under /v1beta, whatever its name."""

import pytest

from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.upstream import build_error_reply

API = "google-generative-ai"


def make_not_found_reply(received):
    message = f"models/x is not found for API version {received.path.split('/')[1]}."
    return build_error_reply(
        404, {"error": {"code": 404, "message": message, "status": "NOT_FOUND"}}
    )


def get_versions(script):
    return [received.path.split("/")[1] for received in script.requests]


def test_a_model_that_v1_does_not_have_is_requested_under_v1beta(gateway, upstream):
    script = upstream.add_script(
        make_not_found_reply, build_stream_body(API, TextSpec("Hi.")), api=API
    )

    assert gateway.fetch_events(script.model)[-1]["type"] == "done"
    assert get_versions(script) == ["v1", "v1beta"]


@pytest.mark.parametrize(
    ("reply", "expected_versions"),
    [(make_not_found_reply, ["v1", "v1beta"]), (build_error_reply(404), ["v1"])],
)
def test_an_unknown_model_is_not_found(gateway, upstream, reply, expected_versions):
    script = upstream.add_script(reply, api=API)

    assert gateway.fetch_events(script.model)[-1]["error"]["code"] == "not_found"
    assert get_versions(script) == expected_versions
