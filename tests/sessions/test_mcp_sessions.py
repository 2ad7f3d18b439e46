"""MCP servers whose sessions expire, and results with `structuredContent`."""

import itertools
import json
import threading

import pytest
from mcp.types import CallToolResult

from streamweir.sessions.tools.mcp_results import convert_mcp_result
from tests.support.session_client import (
    SessionClient,
    build_blocks_body,
    build_call_spec,
    build_text_body,
    get_content_text,
)
from tests.support.upstream import DROP, build_error_reply, wait_until


class StatefulServer:
    """An MCP server with sessions, as in the protocol versions before 2026-07-28."""

    def __init__(self):
        self.session_ids, self.executed_labels = set(), []
        self.session_counter = itertools.count(1)
        self.expires_every_session = False
        self.input_schema = {"type": "object"}
        self.may_finish = threading.Event()

    def __call__(self, received):
        message, session_id = received.body, received.headers.get("mcp-session-id")
        method = message.get("method")
        if method == "initialize":
            self.session_ids.add(session_id := f"session-{next(self.session_counter)}")
            info = {"name": "stateful", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": info}
            return self.build_reply(message, result, mcp_session_id=session_id)
        if received.method == "GET" or session_id is None:
            return build_error_reply(405 if received.method == "GET" else 400, b"")
        is_call = method == "tools/call"
        if session_id not in self.session_ids or (is_call and self.expires_every_session):
            return build_error_reply(404, b"")
        if is_call:
            return self.run_tool(message)
        if method == "tools/list":
            tool = {"name": "record", "inputSchema": self.input_schema}
            return self.build_reply(message, {"tools": [tool]})
        return build_error_reply(202, b"")

    def run_tool(self, message):
        self.executed_labels.append(label := message["params"]["arguments"]["label"])
        if label == "expire":
            self.session_ids.clear()
        reply = self.build_reply(message, {"content": [{"type": "text", "text": label}]})
        reply.before_headers = {"slow": self.may_finish, "drop": DROP}.get(label)
        return reply

    def build_reply(self, message, result, **headers):
        return build_error_reply(
            200, {"jsonrpc": "2.0", "id": message["id"], "result": result}, **headers
        )


@pytest.fixture(scope="module")
def mcp_gateway(start_module_gateway, upstream):
    config = f'[mcp_servers.stateful]\nurl = "{upstream.url}/mcp"'
    # The scripted upstream answers 404 as a proxy, so these tests also need loopback to bypass it.
    return start_module_gateway(config, HTTP_PROXY=upstream.url)


@pytest.fixture
def server(upstream):
    stateful_server = StatefulServer()
    upstream.add_script(stateful_server, name="/mcp")
    return stateful_server


def create_session(gateway, upstream, *label_groups):
    turns = [
        build_blocks_body(
            *(build_call_spec("record", f"call_{label}", label=label) for label in labels)
        )
        for labels in label_groups
    ]
    model = upstream.add_script(*turns, build_text_body("Done")).model
    return SessionClient.create(gateway, model, mcpServers=["stateful"])


def get_result_texts(run):
    return sorted(map(get_content_text, run.results.values()))


@pytest.mark.parametrize("labels", [["a"], list("abcdefgh")])
def test_calls_reconnect_once_and_each_runs_once(mcp_gateway, upstream, server, labels):
    run = create_session(mcp_gateway, upstream, ["expire"], labels).send_prompt()

    assert get_result_texts(run) == sorted(server.executed_labels) == sorted(["expire", *labels])
    assert server.session_ids == {"session-2"}


def test_reconnect_does_not_cancel_call_in_flight(mcp_gateway, upstream, server):
    with create_session(mcp_gateway, upstream, ["slow"]).open_run() as reader:
        wait_until(lambda: server.executed_labels)
        other_run = create_session(mcp_gateway, upstream, ["expire"], ["a"]).send_prompt()
        server.may_finish.set()
        run = reader.read_to_end()

    assert (get_result_texts(run), get_result_texts(other_run)) == (["slow"], ["a", "expire"])
    assert server.executed_labels == ["slow", "expire", "a"]


def test_call_is_not_repeated_after_connection_drop(mcp_gateway, upstream, server):
    run = create_session(mcp_gateway, upstream, ["drop"], ["a"]).send_prompt()

    assert "may or may not have run" in get_content_text(run.results["call_drop"])
    assert server.executed_labels == ["drop", "a"]


def test_reconnects_are_bounded(mcp_gateway, upstream, server):
    server.expires_every_session = True

    run = create_session(mcp_gateway, upstream, ["a"]).send_prompt()

    assert "The call was not run" in get_content_text(run.results["call_a"])
    assert (run.status, len(server.session_ids)) == ("completed", 3)


@pytest.mark.parametrize(
    "keywords",
    [
        {"required": None},
        {"required": True},
        {"required": False},
        {"properties": None},
        {"properties": {"label": {"type": "string", "required": True}}},
    ],
)
def test_tool_with_nonconforming_schema_runs(mcp_gateway, upstream, server, keywords):
    server.input_schema |= keywords

    run = create_session(mcp_gateway, upstream, ["a"]).send_prompt()

    assert (run.status, server.executed_labels) == ("completed", ["a"])


@pytest.mark.parametrize(
    "schema",
    [None, {}, {"type": ["object", "null"]}, {"$ref": "#/$defs/A", "$defs": {"A": {}}}],
)
def test_tool_schema_without_object_root_runs(mcp_gateway, upstream, server, schema):
    server.input_schema = schema

    run = create_session(mcp_gateway, upstream, ["a"]).send_prompt()

    assert (run.status, server.executed_labels) == ("completed", ["a"])


@pytest.mark.parametrize(
    ("result", "expected_text"),
    [
        ({"structuredContent": {"a": 1}}, '{"a":1}'),
        ({"content": None, "structuredContent": {"a": 1}}, '{"a":1}'),
        ({"content": [], "structuredContent": [1, 2]}, '{"result":[1,2]}'),
    ],
)
def test_structured_content_is_kept_from_a_nonconforming_result(
    mcp_gateway, upstream, server, result, expected_text
):
    server.run_tool = lambda message: server.build_reply(message, result)

    run = create_session(mcp_gateway, upstream, ["a"]).send_prompt()

    assert get_result_texts(run) == [expected_text]


@pytest.mark.parametrize(
    ("texts", "structured", "is_appended"),
    [
        ([], {"count": 2}, True),
        (["Found 2 rows."], {"rows": [1, 2]}, True),
        (['{"count": 1}'], {"count": 1, "more": True}, True),
        (["Done."], {"result": "42"}, True),
        (["[" * 100_000], {"count": 2}, True),
        (['{\n  "b": "\\u00e9",\n  "a": 1\n}'], {"a": 1, "b": "é"}, False),
        (["Summary.", '{"a": 1}'], {"a": 1}, False),
        (["plain"], {"result": "plain"}, False),
        (["5"], {"result": 5}, False),
        (["one", '{"a": 2}'], {"result": ["one", {"a": 2}]}, False),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_structured_content_is_kept_unless_text_contains_it(texts, structured, is_appended):
    content = [{"type": "text", "text": text} for text in texts]
    result = CallToolResult.model_validate({"content": content, "structuredContent": structured})

    appended = [json.dumps(structured, separators=(",", ":"))] if is_appended else []
    assert convert_mcp_result(result, 2**20) == "\n".join([*texts, *appended])


def test_structured_content_is_kept_with_image():
    content = [{"type": "image", "mimeType": "image/png", "data": "AAAA"}]
    result = CallToolResult.model_validate({"content": content, "structuredContent": {"width": 1}})

    image, text = convert_mcp_result(result, 2**20)

    assert (image.data, text.text) == ("AAAA", '{"width":1}')
