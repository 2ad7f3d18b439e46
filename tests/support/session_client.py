"""A test client for the session routes, and assertions on run events and histories."""

import json
from collections import Counter
from contextlib import contextmanager

from pydantic import TypeAdapter

from streamweir.stream.agent_events import AgentEvent
from tests.support.response_builders import TextSpec, ToolCallSpec, build_stream_body
from tests.support.server import iter_frames, parse_events

API = "anthropic-messages"
FAST_RETRY_TOML = "[retry]\nbase_delay = 0.01\ncooldown = 0\n"
LOOKUP_TOOL = {
    "name": "lookup",
    "parameters": {
        "type": "object",
        "properties": {"query": {"type": "string"}},
        "required": ["query"],
    },
}
_EVENT_ADAPTER = TypeAdapter(AgentEvent)


def build_text_body(*deltas, api=API):
    return build_stream_body(api, TextSpec(*deltas))


def build_call_spec(name, id, **arguments):
    return ToolCallSpec(name, json.dumps(arguments), id=id)


def build_blocks_body(*blocks, api=API):
    return build_stream_body(api, *blocks)


class SessionClient:
    def __init__(self, server, id, headers=None):
        self.http, self.id, self.headers = server.http, id, headers
        self.path = f"/v1/sessions/{id}"

    @classmethod
    def create(cls, server, model, headers=None, **options):
        response = server.http.post(
            "/v1/sessions", json={"model": model, **options}, headers=headers
        )
        assert response.status_code == 201, response.text
        return cls(server, response.json()["id"], headers)

    def bind_to_server(self, server):
        return SessionClient(server, self.id, self.headers)

    def post(self, action, **body):
        return self.http.post(f"{self.path}/{action}", json=body, headers=self.headers)

    def patch(self, **body):
        return self.http.patch(self.path, json=body, headers=self.headers)

    def send_prompt(self, text="Go.", **fields):
        return parse_run(self.post("prompt", prompt=text, **fields))

    def send_tool_results(self, results, **fields):
        result_list = [{"toolCallId": id, "content": content} for id, content in results.items()]
        return parse_run(self.post("tool-results", results=result_list, **fields))

    @contextmanager
    def open_run(self, text="Go.", **fields):
        body = {"prompt": text, **fields}
        with self.http.stream(
            "POST", f"{self.path}/prompt", json=body, headers=self.headers
        ) as response:
            assert response.status_code == 200, response.read()
            yield RunReader(iter_frames(response))

    def fetch_view(self):
        response = self.http.get(self.path, headers=self.headers)
        assert response.status_code == 200, response.text
        return response.json()

    def fetch_transcript(self):
        return [
            (message["role"], get_content_text(message))
            for message in self.fetch_view()["messages"]
        ]


class RunEvents(list):
    """A run's events."""

    @property
    def end_event(self):
        return self[-1]

    @property
    def status(self):
        return self.end_event["status"]

    @property
    def messages(self):
        return [event["message"] for event in self.filter_by_type("message_end")]

    @property
    def streamed_text(self):
        updates = (
            event["assistantMessageEvent"] for event in self.filter_by_type("message_update")
        )
        return "".join(update.get("delta", "") for update in updates)

    @property
    def results(self):
        return {
            message["toolCallId"]: message
            for message in self.messages
            if message["role"] == "toolResult"
        }

    @property
    def event_types(self):
        return [event["type"] for event in self if event["type"] != "message_update"]

    def filter_by_type(self, kind):
        return [event for event in self if event["type"] == kind]


class RunReader:
    def __init__(self, frames):
        self.frames, self.events = frames, RunEvents()

    def read_until(self, kind, count=1):
        while len(self.events.filter_by_type(kind)) < count:
            self.events.append(next(self.frames)[1])
        return self.events.filter_by_type(kind)[count - 1]

    def read_to_end(self):
        self.events += [event for _, event in self.frames]
        return assert_run_grammar(self.events)


def parse_run(response):
    assert response.status_code == 200, response.text
    return assert_run_grammar(RunEvents(parse_events(response.content)))


def assert_run_grammar(run):
    """Each start event has one end event, and message updates occur only inside a message."""
    event_types = run.event_types
    assert (event_types[0], event_types[-1]) == ("agent_start", "agent_end"), event_types
    counts = Counter(event_types)
    assert counts["agent_start"] == counts["agent_end"] == 1
    for name in ("turn", "tool_execution", "auto_compaction"):
        assert counts[f"{name}_start"] == counts[f"{name}_end"], event_types
    is_open = False
    for event in run:
        _EVENT_ADAPTER.validate_python(event)
        if event["type"].startswith("message_"):
            assert is_open == (event["type"] != "message_start"), event_types
            is_open = event["type"] in ("message_start", "message_update")
    assert not is_open
    return run


def get_content_text(message):
    content = message["content"]
    return (
        content if isinstance(content, str) else "".join(block.get("text", "") for block in content)
    )


def assert_calls_have_results(view):
    """Each call is followed by exactly one result, unless it is pending."""
    open_call_ids = []
    for message in view["messages"]:
        if message["role"] == "toolResult":
            open_call_ids.remove(message["toolCallId"])
            continue
        assert not open_call_ids
        if message["role"] == "assistant":
            open_call_ids = [
                block["id"] for block in message["content"] if block["type"] == "toolCall"
            ]
    assert open_call_ids == [call["id"] for call in view["pendingToolCalls"]]


def get_error_message(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def dump_sent_messages(received):
    """Return the request's messages as JSON text, for substring assertions."""
    return json.dumps(received.body.get("messages") or received.body, ensure_ascii=False)
