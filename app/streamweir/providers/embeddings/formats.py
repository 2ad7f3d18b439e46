"""The request and response format of each API that has embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Final
from urllib.parse import quote

from streamweir.common.errors import UnsupportedRequestError
from streamweir.common.offload import has_large_body
from streamweir.providers.embeddings.request import EmbeddingInputs, EmbeddingOptions
from streamweir.providers.provider import PreparedRequest, Target, UrlReplacement
from streamweir.providers.token_counts import TokenCounts, parse_count, parse_object, parse_objects
from streamweir.providers.transport.demo import DEMO_PROVIDER
from streamweir.stream.wire import JsonObject

MAX_INPUT_COUNT: Final = 2048


class EmbeddingFormat(ABC):
    """Stateless, and without I/O."""

    max_batch_size: ClassVar[int]
    accepts_token_inputs: ClassVar[bool]
    # The names in `EmbeddingOptions.extra_fields` that `build_body` may send.
    extra_field_names: ClassVar[tuple[str, ...]]

    def __init__(self, stream_path: str, embeddings_path: str) -> None:
        self._stream_path, self._embeddings_path = stream_path, embeddings_path

    def prepare_request(
        self, model: str, inputs: EmbeddingInputs, options: EmbeddingOptions
    ) -> PreparedRequest:
        extra_fields, warnings = {}, []
        for name, value in options.extra_fields.items():
            if name in self.extra_field_names:
                extra_fields[name] = value
            else:
                warnings.append(f"`{name[:64]}` was not sent to this provider.")
        path = self._embeddings_path.format(model=quote(model.removeprefix("models/"), safe=""))
        return PreparedRequest(
            self.build_body(model, inputs, options, extra_fields),
            tuple(warnings),
            {"accept": "application/json"},
            is_large=has_large_body.get(),
            url_replacement=UrlReplacement(self._stream_path, path),
        )

    @abstractmethod
    def build_body(
        self,
        model: str,
        inputs: EmbeddingInputs,
        options: EmbeddingOptions,
        extra_fields: JsonObject,
    ) -> JsonObject: ...

    @abstractmethod
    def index_vectors(self, envelope: JsonObject) -> list[tuple[Any, Any]]:
        """Returns the unvalidated (input index, vector index) pairs of a response."""

    @abstractmethod
    def parse_usage(self, envelope: JsonObject) -> TokenCounts: ...


class _OpenAIFormat(EmbeddingFormat):
    max_batch_size = MAX_INPUT_COUNT
    accepts_token_inputs = True
    # After `user`, those with which compatible hosts select a task or truncate an input.
    extra_field_names = (
        "user", "input_type", "task", "task_type", "truncate", "truncation",
        "truncate_prompt_tokens", "normalized", "output_dimension",
    )  # fmt: skip

    def build_body(
        self,
        model: str,
        inputs: EmbeddingInputs,
        options: EmbeddingOptions,
        extra_fields: JsonObject,
    ) -> JsonObject:
        body: JsonObject = {"model": model, "input": inputs, **extra_fields}
        if options.encoding == "base64":
            body["encoding_format"] = "base64"
        if options.dimensions:
            body["dimensions"] = options.dimensions
        return body

    def index_vectors(self, envelope: JsonObject) -> list[tuple[Any, Any]]:
        items = enumerate(parse_objects(envelope.get("data")))
        return [(item.get("index", position), item.get("embedding")) for position, item in items]

    def parse_usage(self, envelope: JsonObject) -> TokenCounts:
        usage = parse_object(envelope.get("usage"))
        token_count = parse_count(usage.get("prompt_tokens") or usage.get("total_tokens"))
        counts = TokenCounts(input=token_count or None, is_final=True)
        counts.update_cost(usage, has_stopped=True)
        return counts


class _GeminiFormat(EmbeddingFormat):
    max_batch_size = 100
    accepts_token_inputs = False
    extra_field_names = ("task_type", "title")

    def build_body(
        self,
        model: str,
        inputs: EmbeddingInputs,
        options: EmbeddingOptions,
        extra_fields: JsonObject,
    ) -> JsonObject:
        settings = {
            "outputDimensionality": options.dimensions,
            "taskType": extra_fields.get("task_type"),
            "title": extra_fields.get("title"),
        }
        common_fields: JsonObject = {"model": f"models/{model.removeprefix('models/')}"}
        if config := {name: value for name, value in settings.items() if value}:
            # The API now documents `embedContentConfig`, but Google's SDK still sends the
            # top-level fields that it replaces.
            common_fields |= {**config, "embedContentConfig": config}
        requests = [common_fields | {"content": {"parts": [{"text": text}]}} for text in inputs]
        return {"requests": requests}

    def index_vectors(self, envelope: JsonObject) -> list[tuple[Any, Any]]:
        items = parse_objects(envelope.get("embeddings"))
        return list(enumerate(item.get("values") for item in items))

    def parse_usage(self, envelope: JsonObject) -> TokenCounts:
        usage = parse_object(envelope.get("usageMetadata"))
        return TokenCounts(input=parse_count(usage.get("promptTokenCount")) or None, is_final=True)


_CHAT_FORMAT: Final = _OpenAIFormat("/chat/completions", "/embeddings")
_RESPONSES_FORMAT: Final = _OpenAIFormat("/responses", "/embeddings")
# By API, and whether a cloud serves it: Vertex AI has another embedding API than Gemini's.
_FORMATS: Final[Mapping[tuple[str, bool], EmbeddingFormat]] = {
    ("openai-chat", False): _CHAT_FORMAT,
    ("openai-chat", True): _CHAT_FORMAT,
    ("openai-responses", False): _RESPONSES_FORMAT,
    ("openai-responses", True): _RESPONSES_FORMAT,
    ("google-generative-ai", False): _GeminiFormat(
        ":streamGenerateContent?alt=sse", ":batchEmbedContents"
    ),
    ("google-interactions", False): _GeminiFormat(
        "/interactions", "/models/{model}:batchEmbedContents"
    ),
}


def select_format(target: Target, options: EmbeddingOptions) -> EmbeddingFormat:
    """Raises `UnsupportedRequestError` if `target` cannot embed such inputs."""
    provider = target.provider
    if provider.base_url == DEMO_PROVIDER.base_url:
        return _CHAT_FORMAT
    embedding_format = _FORMATS.get((provider.api, provider.signer is not None))
    if embedding_format is None:
        raise UnsupportedRequestError(
            f"The provider `{provider.name}` serves no embeddings through this gateway. Use "
            "OpenAI, Azure OpenAI, an OpenAI-compatible host or the Gemini API."
        )
    if options.has_token_inputs and not embedding_format.accepts_token_inputs:
        raise UnsupportedRequestError(
            f"The provider `{provider.name}` does not accept token arrays. Send `input` as text."
        )
    return embedding_format
