"""Assertions for the event grammar, which holds for every response of every provider."""

import json

_BLOCK_TYPES = {"text": "text", "thinking": "thinking", "toolcall": "toolCall"}


def assert_event_grammar(events):
    """Asserts the grammar, and returns the terminal event."""
    start, *middle, terminal = events
    assert start["type"] == "start"
    assert terminal["type"] == ("error" if terminal["reason"] in ("error", "aborted") else "done")
    open_blocks, blocks = {}, []
    citations = [event["citation"] for event in middle if event["type"] == "citation"]
    for event in middle:
        if event["type"] == "citation":
            continue
        kind, phase = event["type"].split("_")
        index = event["contentIndex"]
        if phase == "start":
            assert index == len(blocks)
            blocks.append(None)
            open_blocks[index] = (kind, event, [])
            continue
        assert open_blocks[index][0] == kind
        if phase == "delta":
            assert event["delta"]
            open_blocks[index][2].append(event["delta"])
        else:
            assert phase == "end"
            blocks[index] = event["block"]
            _assert_block_matches_deltas(*open_blocks.pop(index), event["block"])
    assert not open_blocks
    message, usage = terminal["message"], terminal["message"]["usage"]
    assert message["content"] == blocks
    _assert_citations_are_valid(citations, message)
    assert message["stopReason"] == terminal["reason"]
    counts = ("input", "output", "cacheRead", "cacheWrite")
    assert usage["totalTokens"] == sum(usage[name] for name in counts)
    ids = [block["id"] for block in blocks if block["type"] == "toolCall"]
    assert len(set(ids)) == len(ids)
    json.dumps(events, ensure_ascii=False).encode()
    return terminal


def _assert_citations_are_valid(citations, message):
    assert message.get("citations", []) == citations
    assert len({json.dumps(citation, sort_keys=True) for citation in citations}) == len(citations)
    for citation in citations:
        if citation.keys() & {"contentIndex", "start", "end"}:
            text = message["content"][citation["contentIndex"]]["text"]
            assert 0 <= citation["start"] <= citation["end"] <= len(text)


def _assert_block_matches_deltas(kind, start, deltas, block):
    if kind == "block":
        assert block["type"] == start["blockType"]
        assert block["type"] not in _BLOCK_TYPES.values()
        assert not deltas
        return
    assert block["type"] == _BLOCK_TYPES[kind]
    joined = "".join(deltas)
    if kind != "toolcall":
        assert block[kind] == joined
        return
    assert (block["id"], block["name"]) == (start["id"], start["name"])
    assert block["id"]
    assert block["name"]
    if block["arguments"] is None:
        assert block["rawArguments"] == joined
    else:
        assert block["arguments"] == (json.loads(joined) or {})


def get_message_text(message):
    return "".join(block.get("text", "") for block in message["content"])


def get_calls(events):
    """Asserts the grammar, and returns each call's name and arguments."""
    blocks = assert_event_grammar(events)["message"]["content"]
    return [(block["name"], block["arguments"]) for block in blocks if block["type"] == "toolCall"]


def get_text_blocks(events):
    """Asserts the grammar, and returns each text or thinking block's type and content."""
    blocks = assert_event_grammar(events)["message"]["content"]
    return [(block["type"], block[block["type"]]) for block in blocks if block["type"] in block]
