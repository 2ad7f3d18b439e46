import json
import os
import time
from email.utils import formatdate
from pathlib import Path
from typing import get_args

import pytest
from openai.types.responses import ResponseError

from tests.support.grammar import assert_event_grammar
from tests.support.response_builders import encode_frame, encode_named_frame
from tests.support.upstream import APIS

RECORDED_PATHS = sorted(Path(os.environ.get("SHARED_CORPUS", "absent"), "errors").glob("*/*.json"))
# A recorded response is named for its cause.
CODES_BY_CAUSE = {
    "bad-parameter": "invalid_request",
    "context-overflow": "context_overflow",
    "bad-key": "authentication",
    "401-html-page": "authentication",
    "unknown-model": "not_found",
    "gemini-429-quota": "rate_limit",
    "rate-limit": "rate_limit",
    "tool-use-failed": "malformed_tool_call",
    "out-of-credit": "quota",
    "500-internal": "upstream_error",
    "500-unavailable": "upstream_error",
    "502-html-page": "upstream_error",
}


def replay_error(replay, status, body, headers=None, api=APIS[2]):
    content = (body if isinstance(body, str) else json.dumps(body)).encode()
    return assert_event_grammar(replay(api, content, status=status, headers=headers))["error"]


@pytest.mark.parametrize(
    ("status", "error", "code", "retryable"),
    [
        (400, {"message": "Unknown field."}, "invalid_request", False),
        (400, {"message": "Input is too long for the model."}, "context_overflow", False),
        (400, {"message": "Filtered.", "code": "content_filter"}, "content_filter", False),
        (402, "Pay first.", "quota", False),
        (403, {"message": "Not in your region."}, "permission", False),
        (409, {"message": "Busy."}, "conflict", True),
        (413, {"message": "Too big."}, "too_large", False),
        (413, {"message": "Request too large.", "code": "rate_limit_exceeded"}, "too_large", False),
        (
            429,
            {"message": "Too many tokens: reduce the length of the messages"},
            "rate_limit",
            True,
        ),
        (429, {"message": "Spent.", "type": "insufficient_quota"}, "quota", False),
        (
            429,
            {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}},
            "quota",
            False,
        ),
        (429, {"details": [{"violations": [{"quotaId": "RequestsPerDay"}]}]}, "quota", False),
        (500, {"message": "Oops."}, "upstream_error", True),
        (503, {"message": "Later."}, "overloaded", True),
        (504, None, "timeout", True),
        (529, {"type": "overloaded_error"}, "overloaded", True),
        (307, None, "upstream_error", False),
    ],
)
def test_error_response_is_classified_and_not_billed(replay, status, error, code, retryable):
    terminal = assert_event_grammar(
        replay(APIS[0], json.dumps({"error": error}).encode(), status=status)
    )

    actual = terminal["error"]
    assert (actual["code"], actual["retryable"], actual["status"]) == (code, retryable, status)
    assert (actual["provider"], terminal["message"]["usage"]["totalTokens"]) == (APIS[0], 0)
    assert actual["message"]


@pytest.mark.parametrize("api", APIS)
def test_an_error_inside_a_stream_gets_the_code_of_its_embedded_status(replay, api):
    error = assert_event_grammar(
        replay(api, encode_frame({"error": {"code": 429, "message": "Slow."}}))
    )["error"]

    assert (error["code"], error["message"]) == ("rate_limit", "Slow.")


@pytest.mark.parametrize("code", get_args(ResponseError.model_fields["code"].annotation))
def test_failed_response_is_retryable_only_for_transient_codes(replay, code):
    failed = encode_named_frame(
        "response.failed", response={"error": {"code": code, "message": "No."}}
    )

    error = assert_event_grammar(replay(APIS[1], failed))["error"]

    transient_codes = ("server_error", "rate_limit_exceeded", "vector_store_timeout")
    assert error["retryable"] == (code in transient_codes)


@pytest.mark.parametrize("error", [{"message": ["\ud83d"]}, {"request_id": "\ud83d"}])
def test_lone_surrogate_in_an_error_is_replaced(replay, error):
    actual = assert_event_grammar(replay(APIS[2], encode_frame({"error": error})))["error"]

    assert actual["code"] == "upstream_error"
    assert "\ufffd" in actual.get("requestId", actual["message"])


@pytest.mark.parametrize(
    ("value", "expected"), [("7", 7000), ("0.25", 250), ("soon", None), ("-3", None), ("nan", None)]
)
def test_retry_after_in_seconds_is_forwarded(replay, value, expected):
    assert replay_error(replay, 429, {}, {"retry-after": value}).get("retryAfterMs") == expected


def test_retry_after_as_a_date_is_forwarded(replay):
    headers = {"retry-after": formatdate(time.time() + 600, usegmt=True)}

    assert 500_000 < replay_error(replay, 429, {}, headers)["retryAfterMs"] <= 600_000


def test_x_should_retry_false_makes_the_error_not_retryable(replay):
    assert replay_error(replay, 500, {}, {"x-should-retry": "false"})["retryable"] is False


def test_an_error_page_is_shortened_to_its_title_and_keeps_the_request_id(replay):
    page = f"<html><head><title>502 Bad &amp; Gone</title></head>{'<p>x</p>' * 5000}</html>"

    error = replay_error(replay, 502, page, {"x-request-id": "req_9"})

    assert (error["message"], error["requestId"]) == ("502 Bad & Gone", "req_9")


@pytest.mark.skipif(
    not RECORDED_PATHS, reason="SHARED_CORPUS names no directory of recorded errors"
)
@pytest.mark.parametrize("path", RECORDED_PATHS or [None], ids=lambda path: path and path.stem)
def test_each_recorded_error_gets_the_code_of_its_cause(replay, path):
    case = json.loads(path.read_text(encoding="utf-8"))
    expected = next(code for cause, code in CODES_BY_CAUSE.items() if path.stem.endswith(cause))

    error = replay_error(replay, case["status"], case["body"], case["headers"], path.parent.name)

    assert error["code"] == expected
    assert "<" not in error["message"]
