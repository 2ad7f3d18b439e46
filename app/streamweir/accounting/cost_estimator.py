"""An attempt's maximum cost, which is reserved from the budget until the actual cost is known."""

from typing import Final

from streamweir.accounting.usage_totals import to_nanodollars
from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.providers.requested_tools import find_requested_tools
from streamweir.providers.token_counts import parse_count, parse_object
from streamweir.providers.token_estimator import UNKNOWN_CONTEXT_WINDOW, get_prompt_size
from streamweir.stream import StreamRequest

_UNKNOWN_OUTPUT_LIMIT: Final = 128_000
# The Responses API takes no lower `max_output_tokens`.
_MIN_OUTPUT_LIMIT: Final = 16
# Without a limit in the request, a tool has no bound, so these counts are merely above the usual.
_DEFAULT_USE_COUNT: Final = 5
_DEFAULT_IMAGE_COUNT: Final = 2
# The input that one use adds, including the later steps of the response that read it again.
_INPUT_TOKENS_PER_USE: Final = {
    "webSearch": 15_000,
    "webFetch": 25_000,
    "codeExecution": 5_000,
    "file_search": 15_000,
}


def estimate_attempt_cost(
    snapshot: ConfigSnapshot, request: StreamRequest, target: Target, prepared: PreparedRequest
) -> int:
    """Returns the maximum cost of one attempt at `target`, in nanodollars."""
    rules, size = snapshot.translator.catalog.get_rules(target), get_prompt_size(request)
    window = snapshot.get_context_window(target) or UNKNOWN_CONTEXT_WINDOW
    input_tokens = size.estimate_max_tokens(target, window)
    tool_fee = 0.0
    for name, limit in find_requested_tools(target, prepared.body).items():
        default_count = _DEFAULT_IMAGE_COUNT if name == "imageGeneration" else _DEFAULT_USE_COUNT
        use_count = limit or default_count
        tool_fee += snapshot.prices.get_tool_fees(target).compute_fee(name, use_count)
        input_tokens += min(use_count * _INPUT_TOKENS_PER_USE.get(name, 0), window)
    rates = snapshot.prices.require_max_rates(target, input_tokens, prepared.body)
    # A compatible route's request, which is a subclass, can have its own cache lifetimes.
    may_cache_long = (
        request.cache == "long" or request.provider_options or type(request) is not StreamRequest
    )
    input_rate = max(
        rates.input,
        rates.cache_write,
        rates.cache_write_long if may_cache_long else 0,
        rates.max_media_input if size.has_media else 0,
    )
    limits = filter(None, (request.max_tokens, rules.output_limit))
    output_tokens = max(min(limits, default=_UNKNOWN_OUTPUT_LIMIT), _MIN_OUTPUT_LIMIT)
    output_rate = max(rates.output, rates.reasoning, rates.max_media_output)
    output_cost = _count_choices(prepared) * output_tokens * output_rate
    return to_nanodollars(
        (input_tokens * input_rate + output_cost) / 1e6 + rates.request + tool_fee
    )


def _count_choices(prepared: PreparedRequest) -> int:
    """The number of answers, which exceeds 1 only through `allow_options` or passthrough."""
    body = prepared.body
    config = parse_object(body.get("generationConfig") or body.get("generation_config"))
    count = body.get("n") or config.get("candidateCount") or config.get("candidate_count")
    return parse_count(count) or 1
