"""Prepares the blocks of an assistant message that involve provider tools, files or citations."""

from collections.abc import Callable

from streamweir.providers.encoding.normalized_messages import INCOMPLETE_STOP_REASONS, HistoryRules
from streamweir.stream import AssistantTurn, Citation, StreamRequest, Text
from streamweir.stream.messages import AssistantBlock


def find_unpaired_blocks(
    request: StreamRequest, rules: HistoryRules, is_from_target: Callable[[AssistantTurn], bool]
) -> set[int]:
    """Returns the `id()` of each provider tool call or result that the target would reject.

    A call's result may be in the next response, if the turn paused or also called a client tool.
    """
    unpaired: set[int] = set()
    pending_calls: dict[str, int] = {}

    def discard_pending_calls() -> None:
        unpaired.update(pending_calls.values())
        pending_calls.clear()

    for message in request.messages or ():
        if message.role in ("system", "toolResult"):
            continue
        if (
            message.role != "assistant"
            or isinstance(message.content, str)
            or not is_from_target(message)
        ):
            discard_pending_calls()
            continue
        awaits_client = False
        for block in message.content:
            if block.type == "providerToolCall" and block.arguments is not None:
                pending_calls[block.id] = id(block)
            elif block.type == "providerToolCall":
                unpaired.add(id(block))
            elif block.type == "providerToolResult":
                if not pending_calls.pop(block.tool_call_id, None) and rules.pairs_provider_calls:
                    unpaired.add(id(block))
            elif block.type == "toolCall":
                awaits_client = True
        if rules.is_paused(message):
            continue
        if message.stop_reason in INCOMPLETE_STOP_REASONS:
            discard_pending_calls()
        elif not rules.pairs_provider_calls:
            pending_calls.clear()
        elif not awaits_client:
            discard_pending_calls()
    if request.prompt:
        discard_pending_calls()
    return unpaired


def join_cited_text(
    content: list[AssistantBlock], citations: list[Citation]
) -> list[AssistantBlock]:
    """Joins the text blocks that a provider split, within a sentence, to attach citations."""
    cited_indexes = {citation.content_index for citation in citations}
    groups: list[list[AssistantBlock]] = []
    for index, block in enumerate(content):
        is_split = index in cited_indexes or index - 1 in cited_indexes
        if is_split and groups and block.type == groups[-1][0].type == "text":
            groups[-1].append(block)
        else:
            groups.append([block])
    return [
        Text(text="".join([block.text for block in group if block.type == "text"]))
        if len(group) > 1
        else group[0]
        for group in groups
    ]
