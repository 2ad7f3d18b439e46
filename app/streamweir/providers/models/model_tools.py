"""The provider tools that a model runs whether or not the request declares them."""

import re
from typing import Final

from streamweir.providers.provider import Target

_MODEL_PATTERNS: Final = {
    "webSearch": re.compile(
        r"(^|/)(sonar|(groq/)?compound)\b|:online\b|-search-(preview|api)\b|-deep-research\b"
    ),
    "webFetch": re.compile(r"(^|/)compound\b"),
    "codeExecution": re.compile(r"(^|/)compound\b"),
    "imageGeneration": re.compile(r"\b(gemini|gpt)-[\w.-]*\bimage\b|nano-banana"),
}


def find_model_tools(target: Target) -> list[str]:
    if target.provider.host.is_self_hosted:
        return []
    model = target.model.lower()
    return [name for name, pattern in _MODEL_PATTERNS.items() if pattern.search(model)]
