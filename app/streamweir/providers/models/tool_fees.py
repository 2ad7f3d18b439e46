"""The fees for provider tools, which are charged in addition to the tokens."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from streamweir.providers.token_counts import TokenCounts

# The keys of `TokenCounts.units` for OpenAI's image tool, whose tokens are not in the usage.
IMAGE_TOOL_INPUT_KEY: Final = "image_tool_input_tokens"
IMAGE_TOOL_OUTPUT_KEY: Final = "image_tool_output_tokens"
# US dollars per million tokens of gpt-image-1, that tool's default model.
_IMAGE_TOOL_RATES: Final = {IMAGE_TOOL_INPUT_KEY: 10, IMAGE_TOOL_OUTPUT_KEY: 40}

# An image whose tokens are not reported is priced as a square one of high quality.
_OPENAI_FEES: Final = {
    "webSearch": 10, "file_search": 2.5, "codeExecution": 30, "imageGeneration": 167,
}  # fmt: skip
# US dollars per 1,000 uses, by seller, for the fees that a model's entry in the list lacks.
_DEFAULT_FEES: Final[Mapping[str, Mapping[str, float]]] = {
    "anthropic": {"webSearch": 10},
    "openai": _OPENAI_FEES,
    "azure": _OPENAI_FEES,
    "google": {"webSearch": 14, "google_maps": 14},
    "aws": {"webSearch": 30},
    "x-ai": {"webSearch": 5, "x_search": 5, "codeExecution": 5, "file_search": 2.5},
    "groq": {"webSearch": 5, "webFetch": 1},
    "openrouter": {"webSearch": 10, "imageGeneration": 167},
}
# OpenAI charges for a container, which all the calls of a response share.
_CHARGED_ONCE: Final[Mapping[str, tuple[str, ...]]] = dict.fromkeys(
    ("openai", "azure"), ("codeExecution",)
)
_LIST_PRICE_NAMES: Final = {
    "webSearch": "web_searches_kcount",
    "file_search": "storage_searches_kcount",
}


class ToolFees(NamedTuple):
    # US dollars per use, by tool name.
    per_use: Mapping[str, float] = {}
    # The tools that are charged once for a response, however often it uses them.
    charged_once: tuple[str, ...] = ()

    def compute_fee(self, name: str, use_count: int) -> float:
        charged_count = min(use_count, 1) if name in self.charged_once else use_count
        return charged_count * self.per_use.get(name, 0)

    def compute_cost(self, counts: TokenCounts) -> float:
        fees = {name: self.compute_fee(name, count) for name, count in counts.tool_calls.items()}
        if fees.get("imageGeneration") and IMAGE_TOOL_OUTPUT_KEY in counts.units:
            costs = (counts.units.get(key, 0) * rate for key, rate in _IMAGE_TOOL_RATES.items())
            fees["imageGeneration"] = sum(costs) / 1e6
        return sum(fees.values())

    def override(self, fees_per_thousand: Mapping[str, float]) -> "ToolFees":
        per_use = {name: fee / 1000 for name, fee in fees_per_thousand.items()}
        return self._replace(per_use={**self.per_use, **per_use})


def build_tool_fees(seller_id: str, model_id: str, list_prices: Mapping[str, Any]) -> ToolFees:
    """`list_prices` is the model's entry in genai-prices, and is empty for an unlisted model."""
    fees = dict(_DEFAULT_FEES.get(seller_id, {}))
    charged_once = _CHARGED_ONCE.get(seller_id, ())
    if "claude" in model_id:
        fees |= _DEFAULT_FEES["anthropic"] if seller_id else {}
    elif model_id.startswith("gemini-2") and seller_id == "google":
        fees["webSearch"], charged_once = 35, ("webSearch",)
    for name, price_name in _LIST_PRICE_NAMES.items():
        if (price := list_prices.get(price_name)) is not None:
            fees[name] = float(price)
    return ToolFees(charged_once=charged_once).override(fees)
