"""The model list in Gemini's format."""

from starlette.requests import Request

from streamweir.stream.models import ModelInfo
from streamweir.stream.wire import JsonObject


def is_gemini_client(request: Request) -> bool:
    """`/v1/models` is also OpenAI's route, so only the client's headers or key distinguish them."""
    headers = request.headers
    return (
        "x-goog-api-key" in headers
        or "x-goog-api-client" in headers
        or "key" in request.query_params
    )


def encode_gemini_model(info: ModelInfo) -> JsonObject:
    fields = {
        "name": f"models/{info.id}",
        "displayName": info.id,
        "inputTokenLimit": info.context_window,
        "outputTokenLimit": info.max_output_tokens,
        "supportedGenerationMethods": ["generateContent", "countTokens"],
        "thinking": None if info.reasoning is None else bool(info.reasoning),
    }
    return {name: value for name, value in fields.items() if value is not None}
