"""Decides which of a target's own thinking blocks it accepts in a later request."""

from streamweir.providers.encoding.normalized_messages import (
    INCOMPLETE_STOP_REASONS,
    INTERRUPTED_STOP_REASONS,
    AssistantPart,
    HistoryRules,
)
from streamweir.stream import AssistantTurn, Thinking


def can_replay_thinking(block: Thinking, message: AssistantTurn, rules: HistoryRules) -> bool:
    accepts_unsigned = (
        rules.accepts_unsigned_thinking and message.stop_reason not in INTERRUPTED_STOP_REASONS
    )
    return bool(block.signature or (accepts_unsigned and block.thinking))


def drop_trailing_thinking(
    parts: list[AssistantPart], message: AssistantTurn, rules: HistoryRules
) -> None:
    """Providers reject thinking that is not followed by text or a tool call."""
    if not parts or parts[-1].type != "thinking":
        return
    has_only_thinking = all(part.type == "thinking" for part in parts)
    position = rules.rejected_thinking_position
    is_rejected = (
        message.stop_reason in INCOMPLETE_STOP_REASONS
        or position == "last"
        or (position == "alone" and has_only_thinking)
    )
    if is_rejected and (has_only_thinking or not rules.has_late_signatures):
        while parts and parts[-1].type == "thinking":
            parts.pop()
