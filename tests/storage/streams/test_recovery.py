"""Recovery of a log whose owner is lost, for each combination of stored and delivered events."""

import asyncio
import json

from hypothesis import given
from hypothesis import strategies as st

from streamweir.storage.streams.event_log import StreamLog, StreamRecord
from streamweir.storage.streams.recovery import terminate_orphaned_log
from tests.support.grammar import assert_event_grammar

TOOL_CALL = {"type": "toolCall", "id": "c", "name": "f", "arguments": {"a": 1}}
SEARCH_CALL = {"type": "providerToolCall", "id": "p", "name": "webSearch", "arguments": {}}
FILE = {"type": "file", "mimeType": "image/png", "data": "AAAA"}
EVENTS = [
    {"type": "start", "id": "s", "model": "m"},
    {"type": "thinking_start", "contentIndex": 0},
    {"type": "thinking_delta", "contentIndex": 0, "delta": "hm"},
    {"type": "toolcall_start", "contentIndex": 1, "id": "c", "name": "f"},
    {"type": "toolcall_delta", "contentIndex": 1, "delta": '{"a":'},
    {"type": "thinking_end", "contentIndex": 0, "block": {"type": "thinking", "thinking": "hm"}},
    {"type": "text_start", "contentIndex": 2},
    {"type": "toolcall_delta", "contentIndex": 1, "delta": "1}"},
    {"type": "text_delta", "contentIndex": 2, "delta": "é"},
    {"type": "toolcall_end", "contentIndex": 1, "block": TOOL_CALL},
    {"type": "block_start", "contentIndex": 3, "blockType": "providerToolCall"},
    {"type": "block_start", "contentIndex": 4, "blockType": "providerToolResult"},
    {"type": "text_start", "contentIndex": 5},
    {"type": "text_delta", "contentIndex": 5, "delta": "Cited."},
    {"type": "citation", "citation": {"url": "u", "contentIndex": 5, "start": 0, "end": 5}},
    {"type": "block_end", "contentIndex": 3, "block": SEARCH_CALL},
    {"type": "block_start", "contentIndex": 6, "blockType": "file"},
    {"type": "block_start", "contentIndex": 7, "blockType": "providerData"},
    {"type": "citation", "citation": {"url": "unanchored"}},
    {"type": "block_end", "contentIndex": 6, "block": FILE},
]


async def read_recovered_log(stored_count, delivered_count, kind="response"):
    log = StreamLog(StreamRecord("s", "", "", kind, model="m"), lambda *_: None)
    log.append([json.dumps(event).encode() for event in EVENTS[:stored_count]])
    asyncio.get_running_loop().call_soon(terminate_orphaned_log, log)
    reader, events_by_index = log.open_reader(delivered_count), {}
    while not reader.is_finished:
        batch = await reader.read_batch()
        events_by_index |= dict(enumerate(map(json.loads, batch.entries), batch.first_index))
    return events_by_index


@given(st.integers(0, len(EVENTS)), st.integers(0, len(EVENTS)))
def test_every_reader_gets_the_remainder_of_one_valid_stream(stored_count, delivered_count):
    all_events = asyncio.run(read_recovered_log(stored_count, 0))

    assert assert_event_grammar(list(all_events.values()))["error"]["code"] == "unavailable"
    remaining_events = {
        index: event for index, event in all_events.items() if index >= delivered_count
    }
    assert asyncio.run(read_recovered_log(stored_count, delivered_count)) == remaining_events
    assert list(remaining_events.values())[-1]["type"] == "error"
    assert all(event == EVENTS[index] for index, event in all_events.items() if index < len(EVENTS))


def test_a_run_ends_with_one_failed_agent_end():
    [event] = asyncio.run(read_recovered_log(3, 3, "run")).values()

    assert event.pop("error")["code"] == "unavailable"
    usage = dict.fromkeys(["input", "output", "cacheRead", "cacheWrite", "totalTokens"], 0)
    assert event == {
        "type": "agent_end",
        "status": "failed",
        "pendingToolCalls": [],
        "usage": usage,
    }
