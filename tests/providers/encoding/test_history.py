import json
import re

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from streamweir.providers.encoding.history import (
    CONTINUE_TURN_TEXT,
    EMPTY_RESULT_TEXT,
    FIRST_USER_TURN_TEXT,
    MISSING_RESULT_TEXT,
    NormalizedHistory,
)
from streamweir.providers.encoding.normalized_messages import HistoryRules
from streamweir.providers.encoding.tool_identifiers import DEFAULT_CALL_ID_RULE
from streamweir.settings.catalog import ModelRules
from streamweir.stream import StreamRequest
from tests.support.request_factory import (
    CHAT,
    CLAUDE,
    GEMINI,
    GPT,
    IMAGE,
    ONE_MODEL_PER_API,
    WEATHER_TOOL,
    build_assistant_message,
    build_provider_body,
    build_provider_json,
    build_target,
    build_thinking_block,
    build_tool_call,
    build_tool_result,
    build_user_message,
    encode_base64,
    get_rejection_message,
    prepare_request,
)

MISTRAL = "mistral/mistral-small-latest"
SIGNATURE = encode_base64(b"signed")
ID_PATTERNS = {
    CLAUDE: r"[\w-]{1,64}",
    GPT: r"[\w-]{1,64}",
    GEMINI: r"[\w-]{1,64}",
    "chat/any": r"[\w-]{1,40}",
    MISTRAL: r"[A-Za-z0-9]{9}",
}
# For each object type, the key that holds the id of a call or of a result.
CALL_ID_KEYS = {
    "tool_use": "id",
    "function_call": "call_id",
    "function": "id",
    "functionCall": "id",
}
RESULT_ID_KEYS = {
    "tool_result": "tool_use_id",
    "function_call_output": "call_id",
    "tool": "tool_call_id",
    "functionResponse": "id",
}

ids = st.sampled_from(["a", "b", "", "a|1", "a|2", "é", "x.y:0", "abcDEF123", "l" * 70, "l" * 71])
texts = st.sampled_from(["", " \n", "Hello.", "Ends in a space "])
signatures = st.sampled_from(
    [
        None,
        SIGNATURE,
        json.dumps({"id": "rs_1", "encrypted_content": SIGNATURE, "phase": "commentary"}),
        json.dumps([{"type": "reasoning.encrypted", "data": SIGNATURE}]),
        *["", "null", "[1]", '{"id":1}', '[{"type":[],"text":{}}]', "[" * 5000, '"\\ud800"'],
    ]
)
inputs = st.lists(texts | st.just(IMAGE), max_size=2)
blocks = (
    st.builds(
        lambda text, signature: {"type": "text", "text": text, "signature": signature},
        texts,
        signatures,
    )
    | st.builds(build_thinking_block, texts, signatures, redacted=st.booleans())
    | st.builds(
        build_tool_call, ids, signature=signatures, arguments=st.sampled_from([{}, {"a": 1}, None])
    )
)
messages = st.lists(
    st.builds(lambda content: build_user_message(*content), inputs)
    | st.builds(lambda call_id, content: build_tool_result(call_id, *content), ids, inputs)
    | st.builds(
        lambda model, content, reason: build_assistant_message(model, *content, stopReason=reason),
        st.sampled_from([None, *ONE_MODEL_PER_API, MISTRAL]),
        st.lists(blocks, max_size=4),
        st.sampled_from([None, "stop", "toolUse", "length", "error", "aborted"]),
    ),
    max_size=8,
)
seeded_settings = settings(derandomize=True, max_examples=80, deadline=None, database=None)


def encode_turns(model, history):
    body = build_provider_body(model, messages=history, cache="none", checked=False)
    return body.get("messages") or body.get("input") or body["contents"]


def collect_ids(value, id_keys, object_type=None):
    if isinstance(value, list):
        return [item_id for child in value for item_id in collect_ids(child, id_keys)]
    if not isinstance(value, dict):
        return []
    object_type = str(value.get("type") or value.get("role") or object_type)
    own_ids = (
        [value[id_keys[object_type]]]
        if object_type in id_keys and id_keys[object_type] in value
        else []
    )
    return own_ids + [
        item_id for key, child in value.items() for item_id in collect_ids(child, id_keys, key)
    ]


@pytest.mark.parametrize("model", ID_PATTERNS)
@seeded_settings
@given(history=messages)
def test_every_call_has_exactly_one_result_and_a_valid_id(model, history):
    turns = encode_turns(model, [build_user_message("Go."), *history])

    call_ids = collect_ids(turns, CALL_ID_KEYS)
    complete_calls = [
        block
        for message in history
        for block in message["content"]
        if block["type"] == "toolCall" and block["arguments"] is not None
    ]
    assert len(set(call_ids)) == len(call_ids) == len(complete_calls)
    assert collect_ids(turns, RESULT_ID_KEYS) == call_ids
    assert all(re.fullmatch(ID_PATTERNS[model], call_id, re.ASCII) for call_id in call_ids)


@pytest.mark.parametrize("model", [*ONE_MODEL_PER_API, MISTRAL])
@seeded_settings
@given(history=messages, later_messages=messages)
@example(
    history=[build_assistant_message(None, *[build_tool_call("a")] * 2), build_tool_result("a")],
    later_messages=[build_tool_result("a", "Late.")],
)
@example(
    history=[build_assistant_message(None, build_tool_call("a"))],
    later_messages=[build_tool_result("a", "Late.")],
)
def test_a_longer_history_leaves_the_earlier_bytes_unchanged(model, history, later_messages):
    # These models accept a prefill, so a trailing assistant turn could still be extended.
    prefix_messages = [
        build_user_message("Go."),
        *history,
        *([build_user_message("Well?")] if model in (GPT, CHAT) else []),
    ]

    before = msgspec.json.encode(encode_turns(model, prefix_messages))
    after = msgspec.json.encode(
        encode_turns(
            model, [*prefix_messages, build_assistant_message(model, "So."), *later_messages]
        )
    )

    assert after.startswith(before.removesuffix(b"]"))


def repair_history(history):
    request = StreamRequest.model_validate({"model": GEMINI, "messages": history})
    history_rules = HistoryRules(
        DEFAULT_CALL_ID_RULE,
        requires_user_first=True,
        accepts_unsigned_thinking=True,
        has_text_signatures=True,
    )
    return NormalizedHistory(
        request, build_target(GEMINI), ModelRules(prefill=False, signed_calls=True), history_rules
    )


def convert_to_messages(turns):
    def convert_parts(parts):
        return [part.text if part.type == "text" else IMAGE for part in parts]

    def convert_block(block):
        if block.type == "toolCall":
            return build_tool_call(
                block.id, block.name, arguments=block.arguments, signature=block.signature
            )
        if block.type == "thinking":
            return build_thinking_block(block.text, block.signature, redacted=block.redacted)
        return {"type": "text", "text": block.text, "signature": block.signature}

    for turn in turns:
        if turn.role == "user":
            yield build_user_message(*convert_parts(turn.parts))
            continue
        yield build_assistant_message(GEMINI, *map(convert_block, turn.blocks))
        for call in turn.calls:
            content = convert_parts(call.result_parts) if call.result_parts else [call.result]
            yield build_tool_result(call.id, *content, isError=call.is_error)


@seeded_settings
@given(history=messages)
def test_repair_is_idempotent(history):
    repaired_messages = list(
        convert_to_messages(repair_history([*history, build_user_message("Go.")]).turns)
    )

    second_repair = repair_history(repaired_messages)

    assert list(convert_to_messages(second_repair.turns)) == repaired_messages
    assert second_repair.warnings == []


@seeded_settings
@given(history=messages)
def test_claude_gets_alternating_turns_without_blank_blocks(history):
    turns = build_provider_body(CLAUDE, messages=history, prompt="Go.")["messages"]

    assert [turn["role"] for turn in turns] == ["user", "assistant"] * (len(turns) // 2) + ["user"]
    for turn in turns:
        block_types = [block["type"] for block in turn["content"]]
        assert block_types
        assert block_types == sorted(
            block_types, key=lambda block_type: block_type != "tool_result"
        )
        for block in turn["content"]:
            assert block.get("text", "x").strip()
            assert block.get("signature", "x")
            assert block.get("content", "x")


def test_a_call_without_a_result_gets_an_error_and_an_orphan_result_is_dropped():
    history = [
        build_user_message("Go."),
        build_assistant_message(None, build_tool_call("a"), build_tool_call("b")),
        build_tool_result("z", "Stray."),
        build_tool_result("b"),
    ]

    prepared = prepare_request(CLAUDE, messages=history)

    assert prepared.body["messages"][2]["content"] == [
        {
            "type": "tool_result",
            "tool_use_id": "a",
            "content": MISSING_RESULT_TEXT,
            "is_error": True,
        },
        {"type": "tool_result", "tool_use_id": "b", "content": EMPTY_RESULT_TEXT},
    ]
    assert [warning.split()[2] for warning in prepared.warnings] == ["result", "call"]


def test_results_match_calls_across_a_user_message_and_with_duplicate_ids():
    history = [
        build_user_message("Go."),
        build_assistant_message(None, build_tool_call("a")),
        build_assistant_message(None, build_tool_call("a")),
        build_user_message("Hurry."),
    ]

    turns = encode_turns(
        "chat/any", [*history, build_tool_result("a", "One."), build_tool_result("a", "Two.")]
    )

    assert [turn["content"] for turn in turns] == ["Go.", "", "One.", "", "Two.", "Hurry."]


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
@pytest.mark.parametrize(
    ("block", "response_ids", "is_result_sent"),
    [
        ("Text.", (None, None), False),
        ("Text.", ("r1", "r2"), False),
        (build_tool_call("b"), ("r1", "r2"), False),
        ("Text.", ("r1", "r1"), True),
        (build_tool_call("b"), ("r1", "r1"), True),
        (build_tool_call("b"), (None, None), True),
    ],
)
def test_a_result_may_follow_a_fragment_of_its_response_but_not_a_later_response(
    model, block, response_ids, is_result_sent
):
    history = [
        build_user_message("Go."),
        build_assistant_message(model, build_tool_call("a"), responseId=response_ids[0]),
        build_assistant_message(model, block, responseId=response_ids[1]),
        build_tool_result("a", "Sunny."),
    ]

    assert ("Sunny." in build_provider_json(model, messages=history)) == is_result_sent


def test_a_result_may_follow_assistant_text_that_the_client_wrote():
    history = [
        build_user_message("Go."),
        build_assistant_message(None, build_tool_call("a")),
        build_assistant_message(None, "Text."),
        build_tool_result("a", "Sunny."),
    ]

    assert "Sunny." in build_provider_json(CLAUDE, messages=history)


def test_a_result_after_the_next_response_is_dropped():
    history = [
        build_user_message("Go."),
        build_assistant_message(None, build_tool_call("a")),
        build_user_message("Well?"),
        build_assistant_message(None, "It failed."),
    ]

    assert "Late." not in build_provider_json(
        GPT, messages=[*history, build_tool_result("a", "Late."), build_user_message("On.")]
    )


@pytest.mark.parametrize("model", [*ONE_MODEL_PER_API, "deepseek/deepseek-flash"])
def test_an_aborted_turn_keeps_its_text_and_drops_incomplete_blocks(model):
    truncated_call = build_tool_call("cut", arguments=None, rawArguments='{"ci')
    turn = build_assistant_message(
        model, build_thinking_block("Unsigned."), "Said.", truncated_call, stopReason="aborted"
    )

    body = build_provider_json(
        model, messages=[build_user_message("Go."), turn, build_user_message("On.")]
    )

    assert "Said." in body
    assert "Unsigned." not in body
    assert "cut" not in body


def test_trailing_thinking_of_a_truncated_turn_is_dropped():
    turn = build_assistant_message(
        CLAUDE, build_thinking_block("Hm.", SIGNATURE), stopReason="length"
    )

    assert (
        len(encode_turns(CLAUDE, [build_user_message("Go."), turn, build_user_message("On.")])) == 1
    )


def test_signed_thinking_without_text_is_not_encoded_as_redacted():
    turn = build_assistant_message(
        CLAUDE,
        build_thinking_block("", "one"),
        build_thinking_block("", "two", redacted=True),
        "Said.",
    )

    assert encode_turns(CLAUDE, [build_user_message("Go."), turn, build_user_message("On.")])[1][
        "content"
    ][:2] == [
        {"type": "thinking", "thinking": "", "signature": "one"},
        {"type": "redacted_thinking", "data": "two"},
    ]


def test_gemini_gets_a_signature_back_on_its_empty_part():
    turn = build_assistant_message(
        GEMINI, "Said.", {"type": "text", "text": "", "signature": SIGNATURE}
    )

    parts = encode_turns(GEMINI, [build_user_message("Go."), turn, build_user_message("On.")])[1][
        "parts"
    ]

    assert parts == [{"text": "Said."}, {"text": "", "thoughtSignature": SIGNATURE}]


def test_responses_gets_no_item_ids_without_their_reasoning():
    text_block = {
        "type": "text",
        "text": "Said.",
        "signature": '{"id":"msg_1","phase":"commentary"}',
    }
    turn = build_assistant_message(
        GPT, build_thinking_block("Hm.", '{"id":"rs_1"}'), text_block, build_tool_call("c|fc_1")
    )

    items = encode_turns(GPT, [build_user_message("Go."), turn, build_tool_result("c|fc_1", "ok")])

    assert items[1] == {
        "type": "message",
        "role": "assistant",
        "content": "Said.",
        "phase": "commentary",
    }
    assert not any("id" in item for item in items)


@pytest.mark.parametrize(
    "source", ["anthropic/claude-opus-5-6", "messages/claude-sonnet-5-6", None]
)
def test_a_signature_is_replayed_only_to_the_same_provider_and_model(source):
    turn = build_assistant_message(source, build_thinking_block("Hm.", SIGNATURE), "Said.")

    assert SIGNATURE not in build_provider_json(
        CLAUDE, messages=[build_user_message("Go."), turn, build_user_message("On.")]
    )


@pytest.mark.parametrize(
    ("model", "thinking_type"), [(CLAUDE, "adaptive"), ("anthropic/claude-haiku-4-5", None)]
)
def test_a_retry_without_thinking_is_a_valid_request(model, thinking_type):
    history = [
        build_user_message("Go."),
        build_assistant_message(
            model, build_thinking_block("Hm.", SIGNATURE), build_tool_call("a")
        ),
        build_tool_result("a"),
    ]

    prepared = prepare_request(model, messages=history, reasoning="low", without_thinking=True)

    assert SIGNATURE in build_provider_json(model, messages=history, reasoning="low")
    assert SIGNATURE not in str(prepared.body)
    assert prepared.body.get("thinking", {}).get("type") == thinking_type
    assert "thinking was left out" in prepared.warnings[0]


def test_a_conversation_may_begin_and_end_with_the_assistant():
    history = [{"role": "assistant", "content": "Welcome. "}]

    def list_turn_texts(model):
        return [turn["content"][0]["text"] for turn in encode_turns(model, history)]

    assert list_turn_texts(CLAUDE) == [FIRST_USER_TURN_TEXT, "Welcome. ", CONTINUE_TURN_TEXT]
    assert list_turn_texts("anthropic/claude-haiku-4-5") == [FIRST_USER_TURN_TEXT, "Welcome."]
    assert "cannot continue" in prepare_request(CLAUDE, messages=history).warnings[0]


def test_system_messages_join_the_system_prompt():
    history = [
        build_user_message("Go."),
        {"role": "system", "content": "Two."},
        {"role": "system", "content": ""},
    ]

    assert (
        build_provider_body(CLAUDE, systemPrompt="One.", messages=history)["system"]
        == "One.\n\nTwo."
    )


def test_an_empty_conversation_is_rejected():
    assert "nothing to answer" in get_rejection_message(
        GPT, messages=[build_user_message(" "), build_tool_result("a", "Stray.")]
    )


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
def test_invalid_tool_names_are_sanitized_reversibly(model):
    names = ["files.read", "files/read", "3d", "天气", "n" * 100]
    tools = [WEATHER_TOOL, *({"name": name} for name in names)]
    history = [
        build_user_message("Go."),
        build_assistant_message(None, build_tool_call("a", names[0])),
        build_tool_result("a", "ok"),
    ]

    prepared = prepare_request(model, tools=tools, messages=history, toolChoice={"name": names[0]})

    assert list(prepared.tool_names.values()) == names
    assert all(
        re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII) for name in prepared.tool_names
    )
    assert "files.read" not in str(prepared.body)


@pytest.mark.parametrize("model", [CLAUDE, GPT])
@pytest.mark.parametrize("leading_texts", [[], ["Said."]])
def test_rejected_trailing_thinking_is_dropped(model, leading_texts):
    signature = json.dumps({"id": "rs_1", "encrypted_content": SIGNATURE})
    turn = build_assistant_message(
        model, *leading_texts, build_thinking_block("Hm.", signature), stopReason="stop"
    )

    body = build_provider_json(
        model, messages=[build_user_message("Go."), turn, build_user_message("On.")]
    )

    # OpenRouter's Responses route sends reasoning after the text, and requires its replay.
    assert (SIGNATURE in body) == (model == GPT and bool(leading_texts))
    assert ("Said." in body) == bool(leading_texts)


def test_a_claude_prefill_has_no_thinking():
    model = "anthropic/claude-haiku-4-5"
    turn = build_assistant_message(
        model, build_thinking_block("Hm.", SIGNATURE), "One, two, ", stopReason="length"
    )

    body = build_provider_body(
        model, messages=[build_user_message("Count."), turn], reasoning="low"
    )

    assert "thinking" not in body
    assert body["messages"][-1]["content"] == [{"type": "text", "text": "One, two,"}]


def test_a_history_of_only_unusable_thinking_is_encoded():
    model = "openrouter/anthropic/claude-haiku-4.5"

    assert (
        build_provider_body(
            model, messages=[build_assistant_message(model, build_thinking_block("Hm.", "damaged"))]
        )["messages"]
        == []
    )
