"""Converts Converse's system tool calls, their results, images and unknown blocks, both ways.

The signature of a call or a result is its content block, as JSON. An unknown block has an HMAC too.
"""

from typing import Annotated, Any, Final, Literal

import msgspec

from streamweir.providers.block_signatures import BlockSigner
from streamweir.providers.decoding.coercion import encode_signature, generate_call_id, parse_text
from streamweir.providers.decoding.partial_blocks import FragmentBuffer, join_base64
from streamweir.providers.encoding.normalized_messages import decode_signature
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import parse_object, parse_objects
from streamweir.stream.json_codec import parse_arguments
from streamweir.stream.messages import (
    AtomicBlock,
    File,
    ProviderData,
    ProviderToolCall,
    ProviderToolResult,
)
from streamweir.stream.request import ProviderToolType
from streamweir.stream.wire import JsonObject

SYSTEM_TOOLS: Final[dict[ProviderToolType, str]] = {
    "webSearch": "nova_grounding",
    "codeExecution": "nova_code_interpreter",
}
_PORTABLE_NAMES: Final[dict[str, str]] = {name: tool for tool, name in SYSTEM_TOOLS.items()}
# Nova's placeholder for search results that it does not disclose.
_HIDDEN_RESULT: Final = "[HIDDEN]"


def create_signer(provider: Provider | None) -> BlockSigner:
    """Signs unknown blocks, no part of which is restored without a valid HMAC."""
    return BlockSigner(provider, lambda _: None)


class PartialBlock:
    """`member` names the block's type, and `fields` are from its start event."""

    def __init__(
        self, member: str, fields: JsonObject, fragments: FragmentBuffer, tool_names: dict[str, str]
    ) -> None:
        self._member, self._fields, self.fragments = member, fields, fragments
        self._call_id = parse_text(fields.get("toolUseId")) or generate_call_id()
        if member == "toolUse":
            name = parse_text(fields.get("name")) or "tool"
            self._name = tool_names[self._call_id] = _PORTABLE_NAMES.get(name, name)
        else:
            name = (parse_text(fields.get("type")) or "tool").removesuffix("_result")
            self._name = tool_names.get(self._call_id) or _PORTABLE_NAMES.get(name, name)

    def build_placeholder(self) -> AtomicBlock | None:
        """The content with which a truncated response ends a call. Other blocks are omitted."""
        if self._member != "toolUse":
            return None
        return ProviderToolCall(id=self._call_id, name=self._name, arguments=None)

    def build_block(self, provider: Provider | None) -> AtomicBlock:
        fragments = self.fragments.take_fragments()
        if self._member == "toolUse":
            return self._build_call(fragments)
        if self._member == "toolResult":
            return self._build_result([item for part in fragments for item in parse_objects(part)])
        if self._member == "image":
            return self._build_file(parse_objects(fragments))
        name = parse_text(self._member) or "block"
        block = {"type": name, "value": _merge_fragments(self._fields, fragments)}
        return ProviderData(name=name, signature=create_signer(provider).encode(block))

    def _build_call(self, fragments: list[Any]) -> ProviderToolCall:
        texts = (parse_text(parse_object(fragment).get("input")) for fragment in fragments)
        arguments = parse_arguments("".join(filter(None, texts)))
        call = {**self._fields, "toolUseId": self._call_id, "input": arguments}
        signature = None if arguments is None else encode_signature({"toolUse": call})
        return ProviderToolCall(
            id=self._call_id, name=self._name, arguments=arguments, signature=signature
        )

    def _build_result(self, content: list[JsonObject]) -> ProviderToolResult:
        outputs = [parse_object(item.get("json")) for item in content]
        is_error = self._fields.get("status") == "error" or any(
            output.get("isError") is True for output in outputs
        )
        result = {**self._fields, "toolUseId": self._call_id, "content": content}
        return ProviderToolResult(
            tool_call_id=self._call_id,
            name=self._name,
            result="".join(map(_format_result_item, content)) or None,
            is_error=is_error or None,
            signature=encode_signature({"toolResult": result}),
        )

    def _build_file(self, fragments: list[JsonObject]) -> AtomicBlock:
        sources = [parse_object(fragment.get("source")) for fragment in fragments]
        data = join_base64([parse_text(source.get("bytes")) or "" for source in sources])
        locations = (parse_object(source.get("s3Location")).get("uri") for source in sources)
        url = next(filter(None, map(parse_text, locations)), None)
        if not (data or url):
            # Such as an `error` for a blocked image. Without an HMAC, it is never sent back.
            signature = encode_signature({"image": _merge_fragments(self._fields, fragments)})
            return ProviderData(name="image", signature=signature)
        mime_type = f"image/{parse_text(self._fields.get('format')) or 'png'}"
        return File(mime_type=mime_type, data=data or None, url=None if data else url)


def _format_result_item(item: JsonObject) -> str:
    match item:
        case {"text": text}:
            return "" if text == _HIDDEN_RESULT else parse_text(text) or ""
        case {"json": {"stdOut": _} | {"stdErr": _} as output}:
            return "\n".join(filter(None, map(parse_text, map(output.get, ("stdOut", "stdErr")))))
    return encode_signature(item.get("json", item))


def _merge_fragments(fields: JsonObject, fragments: list[Any]) -> Any:
    """The block that `fragments` stream, assuming that a string member arrives in pieces."""
    if fragments and all(type(fragment) is str for fragment in fragments):
        return "".join(fragments)
    pieces: dict[str, list[Any]] = {}
    for fragment in (fields, *parse_objects(fragments)):
        for name, value in fragment.items():
            pieces.setdefault(name, []).append(value)
    return {
        name: "".join(values) if all(type(value) is str for value in values) else values[-1]
        for name, values in pieces.items()
    }


_Identifier = Annotated[str, msgspec.Meta(pattern=r"^[a-zA-Z0-9_.:-]{1,64}\Z")]


class _SignatureStruct(msgspec.Struct, rename="camel", omit_defaults=True):
    """Declares the fields that are sent back, so that a forged one cannot name an S3 object."""


class _ToolUse(_SignatureStruct):
    tool_use_id: _Identifier
    name: _Identifier
    input: JsonObject
    type: Literal["server_tool_use"]


class _ResultItem(_SignatureStruct):
    text: str | None = None
    json: Any = None


class _ToolResult(_SignatureStruct):
    tool_use_id: _Identifier
    content: list[_ResultItem]
    status: Literal["success", "error"] | None = None
    type: str | None = None


class _ToolBlock(_SignatureStruct):
    tool_use: _ToolUse | None = None
    tool_result: _ToolResult | None = None


class _Position(_SignatureStruct):
    document_index: Annotated[int, msgspec.Meta(ge=0)]
    start: int | None = None
    end: int | None = None


class _SourceText(_SignatureStruct):
    text: str


class _DocumentCitation(_SignatureStruct):
    location: dict[Literal["documentChar", "documentPage", "documentChunk"], _Position]
    title: str | None = None
    source_content: list[_SourceText] | None = None


_TOOL_BLOCK_DECODER: Final = msgspec.json.Decoder(_ToolBlock)
_CITATIONS_DECODER: Final = msgspec.json.Decoder(list[_DocumentCitation])


def restore_block(provider: Provider, block: AtomicBlock) -> JsonObject | None:
    if block.type == "file":
        return None
    if block.type == "providerData":
        unknown_block = create_signer(provider).decode(block.signature)
        return unknown_block and {unknown_block["type"]: unknown_block["value"]}
    member = "toolUse" if block.type == "providerToolCall" else "toolResult"
    fields = msgspec.to_builtins(decode_signature(block.signature, _TOOL_BLOCK_DECODER)) or {}
    if member not in fields:
        return None
    if member == "toolResult":
        # Converse rejects a result without content, and an item without a member.
        fields[member]["content"] = list(filter(None, fields[member]["content"])) or [{"json": {}}]
    return {member: fields[member]}


def restore_citations(signature: str, document_count: int) -> list[JsonObject]:
    """Omits the citations of documents that the conversation no longer has."""
    return [
        msgspec.to_builtins(citation)
        for citation in decode_signature(signature, _CITATIONS_DECODER) or ()
        if len(citation.location) == 1
        and all(position.document_index < document_count for position in citation.location.values())
    ]
