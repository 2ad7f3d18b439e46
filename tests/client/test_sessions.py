import asyncio
import functools
import json
import threading
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from streamweir.client import Client, RefusedError, ResponseError
from streamweir.stream import Media
from tests.support.fault_proxy import ConnectionFault
from tests.support.response_builders import TextSpec, ToolCallSpec, build_frames, build_stream_body
from tests.support.upstream import HANG, Reply, wait_until

API = "anthropic-messages"
TEXT_BODY = build_stream_body(API, TextSpec("Fine."))


class Location(BaseModel):
    city: str


def get_forecast(
    location: Location,
    day: Annotated[date, Field(description="When.")],
    unit: Literal["C", "F"] = "C",
):
    """The weather."""
    return {"city": location.city, "weekday": day.isoweekday(), "unit": unit}


def take_positional_arguments(*words: str):
    pass


def build_tool_call_body(*calls):
    return build_stream_body(
        API, *(ToolCallSpec(name, json.dumps(arguments)) for name, arguments in calls)
    )


def list_tool_results(messages):
    return [
        (message.content, bool(message.is_error))
        for message in messages
        if message.role == "toolResult"
    ]


@pytest.fixture
def recorded_notes():
    return []


@pytest.fixture
def note(recorded_notes):
    def note(text: str):
        recorded_notes.append(text)
        return "Noted."

    return note


def test_function_tool_is_declared_executed_and_answered(client, upstream):
    arguments = {"location": {"city": "Köln"}, "day": "2024-02-29"}
    script = upstream.add_script(build_tool_call_body(("get_forecast", arguments)), TEXT_BODY)
    session = client.create_session(script.model, tools=[get_forecast])
    with session.prompt("Weather?") as run:
        ends = [event.status for event in run if event.type == "agent_end"]
    assert (ends, run.text) == (["requires_action", "completed"], "Fine.")
    assert list_tool_results(run.messages) == [
        ('{"city": "Köln", "weekday": 4, "unit": "C"}', False)
    ]
    view = session.view()
    assert (run.result().usage, run.messages) == (view.usage, view.messages)
    [tool] = script.requests[0].body["tools"]
    assert tool["description"] == "The weather."
    assert tool["input_schema"]["required"] == ["location", "day"]
    assert tool["input_schema"]["properties"]["day"]["description"] == "When."


def test_async_functions_exceptions_and_images_become_results(client, upstream):
    image = Media(type="image", mime_type="image/png", data="aGk=")

    async def run_async():
        return "Later."

    def raise_error():
        raise KeyError("door")

    def get_image():
        return image

    invalid_arguments = {"location": {"city": "Köln"}, "day": "soon"}
    calls = build_tool_call_body(
        ("run_async", {}),
        ("raise_error", {}),
        ("get_image", {}),
        ("get_forecast", invalid_arguments),
    )
    tools = [run_async, raise_error, get_image, get_forecast]
    run = client.create_session(upstream.add_script(calls, TEXT_BODY).model, tools=tools).prompt(
        "Go."
    )
    assert run.answer() == "Fine."
    *results, (error_text, is_error) = list_tool_results(run.messages)
    assert results == [("Later.", False), ("KeyError: 'door'", True), ([image], False)]
    assert is_error
    assert error_text.startswith("day: ")


def test_blocking_client_runs_async_function_inside_event_loop(gateway, upstream):
    async def list_holidays():
        return {date(2027, 1, 1): "New Year"}

    async def run_in_event_loop():
        with Client(gateway.url) as client:
            script = upstream.add_script(build_tool_call_body(("list_holidays", {})), TEXT_BODY)
            run = client.create_session(script.model, tools=[list_holidays]).prompt("Go.")
            run.result()
            return run.messages

    assert list_tool_results(asyncio.run(run_in_event_loop())) == [
        ('{"2027-01-01": "New Year"}', False)
    ]


def test_files_accepts_dict_and_output_schema_accepts_pydantic_class(client, upstream):
    script = upstream.add_script(
        build_tool_call_body(("edit", {"path": "a.py", "oldText": "y"})), TEXT_BODY
    )
    session = client.create_session(script.model, files={"a.py": "x"}, output_schema=Location)
    assert "guard_triggered" in [event.type for event in session.prompt("Go.")]
    assert "city" in script.requests[0].body["output_config"]["format"]["schema"]["properties"]


def test_decorated_function_is_called_through_decorator(client, note, recorded_notes):
    session = client.create_session("demo/tools", tools=[functools.cache(note)])
    assert session.ask("once") == session.ask("once") == "The tool answered: Noted."
    assert recorded_notes == ["once"]


@pytest.mark.parametrize("function", [lambda text: text, take_positional_arguments])
def test_unsupported_function_raises_type_error(gateway, function):
    with Client(gateway.url) as client, pytest.raises(TypeError, match="tool"):
        client.create_session("demo/tools", tools=[function])


@pytest.mark.parametrize("fault_position", [0, b"message_upd", b'"agent_end"'])
def test_disconnects_repeat_no_run_or_tool_call(
    create_client, gateway, start_fault_proxy, upstream, note, recorded_notes, fault_position
):
    script = upstream.add_script(build_tool_call_body(("note", {"text": "once"})), TEXT_BODY)
    session_id = create_client(gateway.url).create_session(script.model, tools=[note]).id
    # The first connection of each round is dropped, and the resumed one closes after its response.
    proxy = start_fault_proxy(
        ConnectionFault(fault_position),
        ConnectionFault(b"\r\n0\r\n\r\n"),
        ConnectionFault(fault_position),
    )
    run = create_client(proxy.url).session(session_id, tools=[note]).prompt("Go.")
    assert run.answer() == "Fine."
    assert [message.role for message in run.messages] == [
        "user",
        "assistant",
        "toolResult",
        "assistant",
    ]
    assert (recorded_notes, len(script.requests), proxy.connection_count) == (["once"], 2, 4)


def test_max_rounds_limits_tool_calls(client, upstream, note, recorded_notes):
    script = upstream.add_script(build_tool_call_body(("note", {"text": "again"})))
    session = client.create_session(script.model, tools=[note], max_rounds=3)
    with pytest.raises(ResponseError, match="requires_action"):
        session.ask("Go.")
    assert (len(recorded_notes), len(script.requests)) == (3, 4)


def test_call_without_function_stays_pending(client, upstream, note, recorded_notes):
    script = upstream.add_script(
        build_tool_call_body(("note", {"text": "a"}), ("approve", {})), TEXT_BODY
    )
    session = client.create_session(script.model, tools=[note, {"name": "approve"}])
    [call] = session.prompt("Go.").result().pending_tool_calls
    assert (call.name, recorded_notes) == ("approve", ["a"])
    assert session.send_results([{"toolCallId": call.id, "content": "Yes."}]).answer() == "Fine."


def test_early_exit_aborts_run_and_releases_session(client, upstream):
    script = upstream.add_script(Reply(*build_frames(API, TextSpec("Half"))[:3], HANG), TEXT_BODY)
    session = client.create_session(script.model)
    with session.prompt("Go.") as run:
        while not run.text:
            run.next()
    assert session.ask("Again.") == "Fine."
    assert run.result().status == "aborted"
    assert script.requests[0].disconnect_event.wait(15)


def test_no_function_runs_after_exit(client, upstream, note, recorded_notes):
    script = upstream.add_script(build_tool_call_body(("note", {"text": "a"})))
    with client.create_session(script.model, tools=[note]).prompt("Go.") as run:
        while run.next().type != "agent_end":
            pass
    assert (run.result().status, recorded_notes) == ("requires_action", [])


def test_discarded_message_is_removed_from_text(client, upstream):
    script = upstream.add_script(build_stream_body(API, TextSpec("Let us ", "delve")), TEXT_BODY)
    rules = [{"name": "plain", "pattern": "delve", "reminder": "Use plain words."}]
    run = client.create_session(script.model, rules=rules, coalesce_ms=0).prompt("Go.")
    texts = [run.text for event in run if event.type in ("message_update", "message_discarded")]
    assert list(dict.fromkeys(texts)) == ["", "Let us ", "Fine."]


def test_guard_receives_current_files_each_round(client, upstream):
    files = {"a.txt": "one"}

    def edit(path: str, old_text: str, new_text: str):
        files[path] = files[path].replace(old_text, new_text)

    edits = [("one", "two"), ("one", "wrong"), ("two", "three")]
    replies = [
        build_tool_call_body(("edit", {"path": "a.txt", "old_text": old, "new_text": new}))
        for old, new in edits
    ]
    model = upstream.add_script(*replies, TEXT_BODY).model
    run = client.create_session(model, tools=[edit], files=lambda: files).prompt("Go.")
    assert [event.type for event in run].count("guard_triggered") == 1
    assert files == {"a.txt": "three"}


@pytest.mark.parametrize("is_late", [False, True])
def test_steering_and_follow_ups_continue_same_run(client, upstream, is_late):
    release = threading.Event()
    script = upstream.add_script(Reply(release, TEXT_BODY), TEXT_BODY)
    session = client.create_session(script.model)
    with session.prompt("First.") as run:
        run.follow_up("Third.")
        script.wait_for_request()
        if is_late:
            release.set()
            wait_until(lambda: session.view().status == "idle")
        run.steer("Second.")
        release.set()
        assert run.result().status == "completed"
    assert [message.content for message in run.messages[::2]] == ["First.", "Second.", "Third."]


def test_steering_keeps_finished_results_and_skips_remaining_calls(
    gateway, upstream, note, recorded_notes
):
    def steer_run():
        run.steer("Stop that.")
        return "Done anyway."

    script = upstream.add_script(
        build_tool_call_body(("steer_run", {}), ("note", {"text": "a"})), TEXT_BODY
    )
    with Client(gateway.url) as client:
        run = client.create_session(script.model, tools=[steer_run, note]).prompt("Go.")
        assert run.answer() == "Fine."
    assert list_tool_results(run.messages)[0] == ("Done anyway.", False)
    assert not recorded_notes
    assert "Stop that." in str(script.requests[-1].body)


def test_session_update_list_compact_and_delete(client, note, recorded_notes):
    session = client.create_session("demo/echo", compaction={"keepRecentTokens": 1})
    assert session.ask("Hello.") == "Hello."
    assert session.update(model="demo/tools", tools=[note]).model == "demo/tools"
    assert (session.ask("this"), recorded_notes) == ("The tool answered: Noted.", ["this"])
    assert [summary.id for summary in client.sessions(limit=1).data] == [session.id]
    assert session.compact().tokens_before > 0
    session.abort()
    session.delete()
    with pytest.raises(RefusedError) as raised:
        session.ask("Hello?")
    assert raised.value.status == 404
