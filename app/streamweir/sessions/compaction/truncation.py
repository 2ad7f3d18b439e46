"""The pure functions of compaction: token budgets, the cut index, stubs and truncation."""

from collections.abc import Sequence
from typing import Final, NamedTuple, assert_never

from streamweir.providers.token_estimator import estimate_message_tokens
from streamweir.stream import Media, Message, Text
from streamweir.stream.json_codec import dumps
from streamweir.stream.messages import AssistantBlock
from streamweir.stream.positions import map_blocks
from streamweir.stream.sessions import Compaction

_RESERVE_RATIO: Final = 0.15
_MIN_RESERVE_TOKENS: Final = 16_384
_DEFAULT_KEEP_TOKENS: Final = 20_000
_STUB_TEXT: Final = "[This output was removed to save room. Call the tool again if you need it.]"
_STUB_TOKENS: Final = 40
# The limit for one tool result in the transcript that is summarized.
MAX_RESULT_BYTES: Final = 4000


class TokenBudget(NamedTuple):
    """`limit` bounds the prompt tokens. The newest `keep_tokens` are not summarized."""

    limit: int
    keep_tokens: int


def compute_token_budget(window: int, settings: Compaction, max_tokens: int | None) -> TokenBudget:
    default_reserve = min(max(int(window * _RESERVE_RATIO), _MIN_RESERVE_TOKENS), window // 4)
    reserve = settings.reserve_tokens or max(default_reserve, min(max_tokens or 0, window // 2))
    limit = max(window - reserve, window // 10)
    keep_tokens = min(
        settings.keep_recent_tokens or min(_DEFAULT_KEEP_TOKENS, window // 4), limit // 2
    )
    return TokenBudget(limit, keep_tokens)


def find_cut_index(messages: Sequence[Message], keep_tokens: float) -> int:
    """Return the index of the first kept message.

    The last exchange is always kept, and a tool result is never separated from its call.
    """
    cut_index, tokens, awaits_call = None, 0, False
    provider_call_indexes, max_cut_index = _find_provider_call_indexes(messages), len(messages)
    for index in reversed(range(len(messages))):
        message = messages[index]
        tokens += estimate_message_tokens([message])
        if cut_index is not None and tokens > keep_tokens:
            break
        if message.role != "user":
            awaits_call = message.role == "toolResult"
        max_cut_index = min(max_cut_index, provider_call_indexes.get(index, index))
        if not awaits_call and index <= max_cut_index:
            cut_index = index
    return cut_index or 0


def _find_provider_call_indexes(messages: Sequence[Message]) -> dict[int, int]:
    """For each message with provider tool results, the first message with one of their calls.

    A provider call beside a client call gets its result in the next assistant message.
    """
    indexes_by_id: dict[str, int] = {}
    call_indexes: dict[int, int] = {}
    for index, message in enumerate(messages):
        for block in _list_assistant_blocks(message):
            if block.type == "providerToolCall":
                indexes_by_id[block.id] = index
            elif block.type == "providerToolResult":
                call_index = indexes_by_id.get(block.tool_call_id, index)
                call_indexes[index] = min(call_index, call_indexes.get(index, index))
    return call_indexes


def _list_assistant_blocks(message: Message) -> Sequence[AssistantBlock]:
    if message.role != "assistant" or isinstance(message.content, str):
        return ()
    return message.content


def remove_provider_output(messages: Sequence[Message]) -> list[Message]:
    """Remove each provider tool result together with its call, and replace files with a note.

    A result is replayed from its signature, so it cannot be truncated.
    """
    resolved_call_ids = {
        block.tool_call_id
        for message in messages
        for block in _list_assistant_blocks(message)
        if block.type == "providerToolResult"
    }

    def convert_block(block: AssistantBlock) -> AssistantBlock | None:
        if block.type == "file":
            return Text(text=_render_block(block))
        is_resolved_call = block.type == "providerToolCall" and block.id in resolved_call_ids
        return None if is_resolved_call or block.type == "providerToolResult" else block

    return [
        map_blocks(message, convert_block) if message.role == "assistant" else message
        for message in messages
    ]


def replace_result_with_stub(message: Message) -> Message:
    if message.role == "toolResult" and estimate_message_tokens([message]) > _STUB_TOKENS:
        return message.model_copy(update={"content": _STUB_TEXT})
    return message


def remove_thinking(message: Message) -> Message:
    """A thinking signature may be bound to the preceding messages, which have changed."""
    if message.role != "assistant":
        return message
    return map_blocks(message, lambda block: None if block.type == "thinking" else block)


def remove_context_references(message: Message) -> Message:
    """Remove thinking, and the signatures that replay citations, whose sources may be removed."""
    if message.role == "assistant" and message.citations:
        message = map_blocks(
            message, lambda block: Text(text=block.text) if block.type == "text" else block
        )
    return remove_thinking(message)


def truncate_results(messages: Sequence[Message], available_tokens: float) -> list[Message]:
    """Truncate the largest tool results until `messages` fit `available_tokens`."""
    sizes = [
        estimate_message_tokens([message]) for message in messages if message.role == "toolResult"
    ]
    available_tokens -= estimate_message_tokens(messages) - sum(sizes)
    for index, size in enumerate(sorted(sizes)):
        tokens_per_result = max(int(available_tokens / (len(sizes) - index)), _STUB_TOKENS)
        if size > tokens_per_result:
            return [_truncate_result(message, tokens_per_result) for message in messages]
        available_tokens -= size
    return list(messages)


def _truncate_result(message: Message, tokens: int) -> Message:
    if message.role != "toolResult" or estimate_message_tokens([message]) <= tokens:
        return message
    return message.model_copy(
        update={"content": truncate_middle(render_message_text(message), tokens * 3)}
    )


def truncate_middle(text: str, max_bytes: int) -> str:
    """Keep about `max_bytes` of `text`, half from its start and half from its end."""
    encoded, half = text.encode(), max(max_bytes // 2, 1)
    if len(encoded) <= max_bytes:
        return text
    marker = b"\n[%d bytes were left out here.]\n" % (len(encoded) - 2 * half)
    return (encoded[:half] + marker + encoded[-half:]).decode(errors="ignore")


def render_message_text(message: Message) -> str:
    if isinstance(message.content, str):
        return message.content
    parts: list[str] = []
    previous_type = None
    for block in message.content:
        if text := _render_block(block):
            # Citations split one sentence of a response into several text blocks.
            is_same_text = message.role == "assistant" and block.type == previous_type == "text"
            parts += [text] if is_same_text or not parts else ["\n", text]
            previous_type = block.type
    return "".join(parts)


def _render_block(block: AssistantBlock | Media) -> str:
    if block.type == "text":
        return block.text
    if block.type == "toolCall" or block.type == "providerToolCall":
        return f"[calls {block.name} with {dumps(block.arguments)}]"
    if block.type == "providerToolResult":
        lines = filter(None, [block.result, *(source.url for source in block.sources or ())])
        text = truncate_middle("\n".join(lines), MAX_RESULT_BYTES)
        return f"[{'error' if block.is_error else 'result'} of {block.name}] {text}"
    if block.type == "file" or isinstance(block, Media):
        return f"[{block.type}: {block.name or block.mime_type}]"
    if block.type == "thinking" or block.type == "providerData":
        return ""
    assert_never(block)
