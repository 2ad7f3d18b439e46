"""On-demand compaction, for a target that is not passed through."""

from streamweir.api.compat.anthropic_messages.provider_blocks import PLACEHOLDER_TOKEN
from streamweir.api.compat.anthropic_messages.response import MessagesResponseEncoder
from streamweir.api.compat.compaction import SummaryEncoderMixin, get_summary
from streamweir.stream import AssistantMessage
from streamweir.stream.wire import JsonObject


class CompactionResponseEncoder(SummaryEncoderMixin, MessagesResponseEncoder):
    """Responds to `compaction: {type: summarize}` with one compaction block."""

    def encode_summary(self, summary: str, message: AssistantMessage) -> bytes:
        self._writer.deferred_blocks.append(_build_compaction_block(summary))
        return self.encode_done(message)

    def encode_full_response(self, message: AssistantMessage) -> JsonObject:
        return self._build_final_message([_build_compaction_block(get_summary(message))], message)

    def _build_stop_fields(self, message: AssistantMessage) -> JsonObject:
        return super()._build_stop_fields(message) | {"stop_reason": "compaction"}


def _build_compaction_block(summary: str) -> JsonObject:
    block = {"type": "compaction", "content": summary, "encrypted_content": None}
    return block | {"signature": PLACEHOLDER_TOKEN}
