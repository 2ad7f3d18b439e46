"""`compaction_trigger` and /v1/responses/compact, for a target that is not passed through."""

from typing import Final

from streamweir.api.compat.compaction import SummaryEncoderMixin, get_summary
from streamweir.api.compat.openai_responses.provider_items import generate_item_id
from streamweir.api.compat.openai_responses.response import ResponsesResponseEncoder, encode_usage
from streamweir.api.compat.response_encoder import build_warnings_field
from streamweir.api.compat.signature_envelope import SignatureEnvelope
from streamweir.stream import AssistantMessage, ProviderData
from streamweir.stream.wire import JsonObject

_SUMMARY_BLOCK_NAME: Final = "gatewaySummary"
# About 64,000 tokens, which is what Codex retains when it builds the compacted history itself.
_MAX_RETAINED_CHARS: Final = 256_000


def read_summary(envelope: SignatureEnvelope) -> str | None:
    """Returns the text of a compaction item that the gateway wrote, or None for any other."""
    block = envelope.decode_block() or {}
    summary = block.get("signature") if block.get("name") == _SUMMARY_BLOCK_NAME else None
    return summary if isinstance(summary, str) else None


class CompactionItemEncoder(SummaryEncoderMixin, ResponsesResponseEncoder):
    """Responds with exactly one compaction item, as Codex requires after a trigger."""

    def encode_summary(self, summary: str, message: AssistantMessage) -> bytes:
        return self._encode_whole_item(self._build_item(summary)) + self.encode_done(message)

    def encode_full_response(self, message: AssistantMessage) -> JsonObject:
        self._writer.output.append(self._build_item(get_summary(message)))
        return self._build_final_response(message)

    def _build_item(self, summary: str) -> JsonObject:
        block = ProviderData(name=_SUMMARY_BLOCK_NAME, signature=summary)
        token = self.encode_envelope(block)
        return {"type": "compaction", "id": generate_item_id("cmp"), "encrypted_content": token}


class CompactedResponseEncoder(CompactionItemEncoder):
    """Responds with the latest user messages and a compaction item: the next request's `input`."""

    def __init__(self, model: str, user_texts: list[list[str]]) -> None:
        """`user_texts` has the text parts of each user message."""
        super().__init__(model, {}, {})
        remaining_chars = _MAX_RETAINED_CHARS
        for texts in filter(None, reversed(user_texts)):
            remaining_chars -= sum(map(len, texts))
            if remaining_chars < 0:
                break
            content = [{"type": "input_text", "text": text} for text in texts]
            item = {"type": "message", "id": generate_item_id("msg"), "status": "completed"}
            self._writer.output.append({**item, "role": "user", "content": content})
        self._writer.output.reverse()

    def _build_final_response(self, message: AssistantMessage) -> JsonObject:
        return {
            "id": f"resp_{self.id}",
            "object": "response.compaction",
            "created_at": self._created_at,
            "output": self._writer.output,
            "usage": encode_usage(message.usage),
            **build_warnings_field(message),
        }
