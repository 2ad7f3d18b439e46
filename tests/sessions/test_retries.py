import json

from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
)
from tests.support.session_client import (
    API,
    SessionClient,
    build_text_body,
    dump_sent_messages,
    get_error_message,
    parse_run,
)
from tests.support.upstream import DROP, Reply, build_error_reply

DISCONNECTED_REPLY = Reply(*build_frames(API, TextSpec("Half"))[:3], DROP)
IMAGE = {"type": "image", "mimeType": "image/png", "data": "c3BvaWx0"}


def test_disconnected_message_is_discarded_and_retried(session_gateway, upstream):
    script = upstream.add_script(
        DISCONNECTED_REPLY, build_error_reply(429, retry_after_ms="120"), build_text_body("Whole")
    )
    session = SessionClient.create(session_gateway, script.model)

    run = session.send_prompt()

    retry_event_types = ["message_start", "message_discarded", "auto_retry_start"]
    assert run.event_types[4:-2] == [
        *retry_event_types,
        *retry_event_types,
        "message_start",
        "message_end",
        "auto_retry_end",
    ]
    first, second = run.filter_by_type("auto_retry_start")
    assert (first["attempt"], first["error"]["code"]) == (1, "upstream_disconnected")
    assert (second["attempt"], second["maxAttempts"]) == (2, 3)
    assert second["delayMs"] >= 120
    assert run.filter_by_type("auto_retry_end")[0]["success"]
    assert session.fetch_transcript() == [("user", "Go."), ("assistant", "Whole")]
    assert "Half" not in dump_sent_messages(script.requests[2])
    assert run.end_event["usage"]["input"] == session.fetch_view()["usage"]["input"] == 24


def test_attempts_are_bounded_per_target_and_last_partial_message_is_kept(
    session_gateway, upstream
):
    first, second = (
        upstream.add_script(build_error_reply(529)),
        upstream.add_script(DISCONNECTED_REPLY),
    )
    session = SessionClient.create(session_gateway, first.model, fallbacks=[second.model])

    run = session.send_prompt()

    assert (len(first.requests), len(second.requests)) == (3, 3)
    assert (run.status, run.end_event["error"]["code"]) == ("failed", "upstream_disconnected")
    assert [event["success"] for event in run.filter_by_type("auto_retry_end")] == [False]
    assert session.fetch_transcript()[1:] == [("assistant", "Half")]
    assert session.fetch_view()["lastRun"]["error"] == run.end_event["error"]


def test_non_retryable_error_is_not_retried(session_gateway, upstream):
    script = upstream.add_script(build_error_reply(400), build_text_body("Later"))
    session = SessionClient.create(session_gateway, script.model)

    assert (session.send_prompt().status, len(script.requests)) == ("failed", 1)
    assert session.send_prompt().status == "completed"


def test_abort_interrupts_backoff_delay(session_gateway, upstream):
    script = upstream.add_script(build_error_reply(429, retry_after="19"))
    session = SessionClient.create(session_gateway, script.model)
    with session.open_run() as reader:
        reader.read_until("auto_retry_start")
        session.post("abort")
        run = reader.read_to_end()

    assert (run.status, len(script.requests)) == ("aborted", 1)
    assert "rate_limit" not in json.dumps(run.end_event)


def test_retry_after_malformed_call_includes_reminder(session_gateway, upstream):
    script = upstream.add_script(
        build_stream_body(API, ToolCallSpec("lookup", "{query: x}")), build_text_body("Sorry")
    )

    assert SessionClient.create(session_gateway, script.model).send_prompt().status == "completed"
    assert "JSON object" in dump_sent_messages(script.requests[1])


def test_rejected_file_fails_only_one_run(session_gateway, upstream):
    script = upstream.add_script(
        lambda request: (
            build_error_reply(400)
            if IMAGE["data"] in dump_sent_messages(request)
            else build_text_body("Ok")
        )
    )
    session = SessionClient.create(session_gateway, script.model)

    first = parse_run(session.post("prompt", content=[IMAGE, {"type": "text", "text": "Look."}]))
    statuses = [first.status, session.send_prompt().status, session.send_prompt().status]

    assert (statuses, len(script.requests)) == (["failed", "completed", "completed"], 4)
    assert "Look." in dump_sent_messages(script.requests[-1])
    assert session.fetch_view()["messages"][0]["content"][0] == IMAGE


def test_file_is_kept_if_omitting_it_also_fails(session_gateway, upstream):
    script = upstream.add_script(*[build_error_reply(400)] * 3, build_text_body("Ok"))
    session = SessionClient.create(session_gateway, script.model)

    first = parse_run(session.post("prompt", content=[IMAGE]))
    statuses = [first.status, session.send_prompt().status, session.send_prompt().status]

    assert statuses == ["failed", "failed", "completed"]
    assert IMAGE["data"] in dump_sent_messages(script.requests[-1])


def test_patch_or_prompt_with_unsupported_file_is_rejected(session_gateway):
    messages = [{"role": "user", "content": [IMAGE]}]
    session = SessionClient.create(session_gateway, "demo/echo", messages=messages)

    assert "no images" in get_error_message(session.patch(model=f"{API}/text-only"), 400)
    response = session.post("prompt", content=[IMAGE | {"data": "./photo.png"}])
    assert "base64" in get_error_message(response, 400)
    assert (session.fetch_view()["model"], session.fetch_view()["messages"]) == (
        "demo/echo",
        messages,
    )


def test_rejected_thinking_is_omitted_from_later_turns(session_gateway, upstream):
    rejection = build_error_reply(
        400, {"error": {"message": "It is bound to a different conversation."}}
    )
    script = upstream.add_script(
        build_stream_body(API, ThinkingSpec("Old thought", signature="a"), TextSpec("One")),
        rejection,
        build_stream_body(API, ThinkingSpec("New thought", signature="b"), TextSpec("Two")),
    )
    session = SessionClient.create(session_gateway, script.model)

    for _ in range(3):
        session.send_prompt()

    assert len(script.requests) == 4
    assert "New thought" in dump_sent_messages(script.requests[3])
    assert "Old thought" not in dump_sent_messages(script.requests[3])


def test_unsupported_context_goes_to_fallback(session_gateway, upstream):
    vision_script = upstream.add_script(build_text_body("A photo"))
    session = SessionClient.create(
        session_gateway, "openai-chat/gpt-oss-20b", fallbacks=[vision_script.model]
    )

    run = parse_run(session.post("prompt", content=[IMAGE]))

    assert (run.status, run.streamed_text) == ("completed", "A photo")
