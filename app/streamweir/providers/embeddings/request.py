"""An embedding request, in the form that admission, hooks and accounting share with generation."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from streamweir.common.errors import GatewayError
from streamweir.stream import StreamRequest, UserMessage
from streamweir.stream.wire import JsonObject

VectorEncoding = Literal["float", "base64"]
EmbeddingInputs = Sequence[str] | Sequence[list[int]]


class EmbeddingOptions(msgspec.Struct, frozen=True, kw_only=True):
    input_count: int
    has_token_inputs: bool
    encoding: VectorEncoding
    dimensions: int | None
    # The request's remaining fields, such as `user` and `input_type`.
    extra_fields: JsonObject


class EmbeddingRequest(StreamRequest, arbitrary_types_allowed=True):
    """Each input is a user message. That of a token array has the array's JSON as its text."""

    embedding: EmbeddingOptions

    @classmethod
    def from_inputs(
        cls, model: str, inputs: EmbeddingInputs, options: EmbeddingOptions
    ) -> "EmbeddingRequest":
        texts = (
            item if isinstance(item, str) else msgspec.json.encode(item).decode() for item in inputs
        )
        messages = [{"role": "user", "content": text} for text in texts]
        return cls.model_validate(
            {"model": model, "messages": messages, "maxTokens": 1, "embedding": options}
        )

    def list_inputs(self) -> EmbeddingInputs:
        """Reads the inputs from `messages`, which a `before_request` hook may have rewritten."""
        texts = [
            message.content
            for message in self.messages or ()
            if isinstance(message, UserMessage) and isinstance(message.content, str)
        ]
        if len(texts) == self.embedding.input_count:
            try:
                return (
                    list(map(_decode_tokens, texts)) if self.embedding.has_token_inputs else texts
                )
            except msgspec.DecodeError:
                pass
        raise GatewayError(
            "internal",
            "The `before_request` hook must keep one user message for each embedding input.",
        )


_decode_tokens = msgspec.json.Decoder(list[int]).decode
