"""Claude's `max_tokens`, `thinking` and `output_config.effort`, which depend on each other."""

from typing import Final

from streamweir.providers.encoding.compat_options import CompatOptions
from streamweir.providers.encoding.parameters import THINKING_BUDGETS, RequestPlan
from streamweir.stream.wire import JsonObject

# The API requires `max_tokens`. This is used if the model's output limit is unknown.
_DEFAULT_MAX_TOKENS: Final = 8192
_MIN_THINKING_BUDGET: Final = 1024


def build_thinking_fields(plan: RequestPlan, options: CompatOptions | None = None) -> JsonObject:
    """`options` has an exact budget and a separate effort, which `reasoning` cannot express."""
    rules, effort = plan.rules, options and options.effort_without_thinking
    if effort and plan.is_thinking_enabled and not rules.thinks_by_default:
        plan.effort = None
    body: JsonObject = {"max_tokens": plan.max_tokens or rules.output_limit or _DEFAULT_MAX_TOKENS}
    _add_thinking(body, plan)
    if effort and rules.thinking == "effort" and effort in rules.efforts:
        body.setdefault("output_config", {}).setdefault("effort", effort)
    elif effort and not plan.is_thinking_enabled:
        plan.add_warning("The `effort` was dropped", "has no such level without thinking")
    budget = options and options.thinking_budget
    if budget and "budget_tokens" in body.get("thinking", ()) and budget < body["max_tokens"]:
        body["thinking"]["budget_tokens"] = budget
    return body


def _add_thinking(body: JsonObject, plan: RequestPlan) -> None:
    if plan.rules.thinking == "budget":
        if plan.is_thinking_enabled and (
            conflict := _find_budget_conflict(plan, body["max_tokens"])
        ):
            plan.disable_thinking(conflict)
        if plan.is_thinking_enabled and plan.effort:
            _add_thinking_budget(body, plan, THINKING_BUDGETS[plan.effort])
    elif plan.is_thinking_enabled:
        # Without `display`, newer models send thinking blocks with no text.
        body["thinking"] = {"type": "adaptive", "display": "summarized"}
        if plan.effort:
            body["output_config"] = {"effort": plan.effort}
    if plan.effort == "off" and plan.rules.off_as != "omit":
        body["thinking"] = {"type": plan.rules.off_as}


def _find_budget_conflict(plan: RequestPlan, max_tokens: int) -> str | None:
    """Returns the reason why the API would reject a thinking budget, or None."""
    if max_tokens <= _MIN_THINKING_BUDGET:
        return f"needs a `maxTokens` above {_MIN_THINKING_BUDGET} to reason"
    if plan.history.get_trailing_assistant_turn():
        return "cannot reason when it continues an assistant turn"
    first_block = None
    for turn in reversed(plan.history.turns):
        if turn.role == "user":
            break
        first_block = turn.blocks[0]
    if first_block and first_block.type != "thinking":
        return "cannot start to reason in the middle of a tool loop"
    return None


def _add_thinking_budget(body: JsonObject, plan: RequestPlan, budget: int) -> None:
    if not (plan.max_tokens or plan.rules.output_limit):
        body["max_tokens"] += budget
    if budget >= body["max_tokens"]:
        budget = max(body["max_tokens"] * 3 // 4, _MIN_THINKING_BUDGET)
        plan.add_warning(
            f"`reasoning` was lowered to {budget} tokens", "counts it towards `maxTokens`"
        )
    body["thinking"] = {"type": "enabled", "budget_tokens": budget, "display": "summarized"}
