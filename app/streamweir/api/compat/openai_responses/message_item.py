"""Builds a Responses message item from consecutive text blocks and their citations."""

from streamweir.api.compat.openai_common import build_document_citation, build_url_citation
from streamweir.api.compat.openai_responses.provider_items import API, generate_item_id
from streamweir.api.compat.signature_envelope import SignatureOrigin, encode_signature_envelope
from streamweir.stream import Citation, Text
from streamweir.stream.json_codec import loads
from streamweir.stream.wire import JsonObject


def build_part(content_kind: str, text: str) -> JsonObject:
    if content_kind == "refusal":
        return {"type": "refusal", "refusal": text}
    if content_kind == "reasoning":
        return {"type": "summary_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class MessageAccumulator:
    """`kind` is `message` or `refusal`. A citation may be added after the item is complete."""

    def __init__(self, kind: str, output_index: int) -> None:
        self.kind, self.output_index = kind, output_index
        self.initial_item: JsonObject = {
            "type": "message",
            "id": generate_item_id("msg"),
            "role": "assistant",
            "status": "in_progress",
            "content": [],
        }
        self._part = build_part(kind, "")
        self.annotations: list[JsonObject] = self._part.get("annotations", [])
        self._blocks: list[tuple[Text, SignatureOrigin]] = []
        # The offset of each block in the joined text, by content index.
        self._offsets: dict[int | None, int] = {}
        self._length = 0

    def add_block(self, content_index: int, block: Text, origin: SignatureOrigin) -> None:
        self._blocks.append((block, origin))
        self._offsets[content_index] = self._length
        self._length += len(block.text)

    def add_citation(self, citation: Citation) -> JsonObject | None:
        """Returns the annotation. A citation without a URL goes to the part's extra `citations`."""
        offset = self._offsets.get(citation.content_index, self._length)
        if not citation.url or self.kind == "refusal":
            self._part.setdefault("citations", []).append(build_document_citation(citation, offset))
            return None
        self.annotations.append({"type": "url_citation", **build_url_citation(citation, offset)})
        return self.annotations[-1]

    def build_completed_item(self) -> JsonObject:
        text = "".join([block.text for block, _ in self._blocks])
        self._part["refusal" if self.kind == "refusal" else "text"] = text
        item = self.initial_item | {"content": [self._part], "status": "completed"}
        if not any(block.signature for block, _ in self._blocks):
            return item
        # Each block has an envelope with its start offset, so that a replay restores the blocks.
        item["signature"] = " ".join(
            encode_signature_envelope(block, origin, (offset, 0))
            for (block, origin), offset in zip(self._blocks, self._offsets.values(), strict=True)
        )
        block, origin = self._blocks[-1]
        if origin.api == API and block.signature:
            phase = loads(block.signature.encode()).get("phase")
            return item | {"phase": phase} if phase else item
        return item
