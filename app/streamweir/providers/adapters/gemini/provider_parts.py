"""Converts Gemini's parts other than text and function calls to atomic blocks, and back.

An inline file's signature is its `thoughtSignature`. Any other block's holds its whole part.
"""

from collections import defaultdict, deque
from typing import Final

from streamweir.providers.block_signatures import BlockSigner
from streamweir.providers.decoding.coercion import generate_call_id, parse_text
from streamweir.providers.decoding.provider_content import (
    UNKNOWN_MEDIA_TYPE,
    convert_arguments,
)
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import parse_object
from streamweir.stream.messages import (
    AtomicBlock,
    File,
    ProviderData,
    ProviderToolCall,
    ProviderToolResult,
)
from streamweir.stream.wire import JsonObject

_TOOL_NAMES: Final = {
    "GOOGLE_SEARCH_WEB": "webSearch",
    "GOOGLE_SEARCH_IMAGE": "webSearch",
    "URL_CONTEXT": "webFetch",
}
# Gemini rejects these calls and their responses in a request.
_UNREPLAYABLE_TOOL_TYPE: Final = "MEDIA_PROCESSING"
# Before Gemini 3, a file search appears as code that has no result.
_FILE_SEARCH_CODE: Final = "print(file_search.query("
_METADATA_FIELDS: Final = frozenset({"thoughtSignature", "thought", "partMetadata"})
# What any client may send back. Any other part needs an HMAC, since it may refer to stored files.
_UNRESTRICTED_FIELDS: Final = {
    "executableCode": ("id", "language", "code"),
    "codeExecutionResult": ("id", "outcome", "output"),
    "toolCall": ("id", "toolType", "toolName", "args"),
    "toolResponse": ("id", "toolType", "response"),
    "inlineData": ("mimeType", "data"),
}


def find_content_field(part: JsonObject) -> str | None:
    """Returns the name of the field that holds the part's content, or None if it has none."""
    names = (name for name, value in part.items() if value is not None)
    return next((name for name in names if name not in _METADATA_FIELDS), None)


def create_signer(provider: Provider | None) -> BlockSigner:
    return BlockSigner(provider, _restrict_envelope)


def _build_envelope(part: JsonObject) -> JsonObject:
    """`BlockSigner` requires a `type`, which a part lacks."""
    return {"type": "part", "part": part}


def _restrict_envelope(envelope: JsonObject) -> JsonObject | None:
    part = parse_object(envelope.get("part"))
    field = find_content_field(part)
    if field is None or field not in _UNRESTRICTED_FIELDS:
        return None
    content = parse_object(part[field])
    restricted: JsonObject = {
        name: part[name] for name in ("thought", "thoughtSignature") if name in part
    }
    restricted[field] = {
        name: content[name] for name in _UNRESTRICTED_FIELDS[field] if name in content
    }
    return _build_envelope(restricted)


def restore_part(signer: BlockSigner, block: AtomicBlock) -> JsonObject | None:
    """Returns the part that `block` was converted from, or None if it is not sent back."""
    if block.type != "file" or not block.data:
        return parse_object((signer.decode(block.signature) or {}).get("part")) or None
    part = {"inlineData": {"mimeType": block.mime_type, "data": block.data}}
    return part | {"thoughtSignature": block.signature} if block.signature else part


class PartConverter:
    """Pairs each result with its call: by id or, where a model sends none, in order."""

    def __init__(self, provider: Provider | None = None) -> None:
        """Omit `provider` for a client's parts, so that they get no HMAC."""
        self._signer = create_signer(provider)
        self.called_tools: set[str] = set()
        self._pending_call_ids: defaultdict[str, deque[str]] = defaultdict(deque)

    def convert_part(self, part: JsonObject) -> AtomicBlock:
        # An image in a thought is a draft, not a part of the answer.
        file = None if part.get("thought") else _convert_file(part)
        if file and file.data:
            return file
        signature = self._signer.encode(_build_envelope(part))
        if file:
            return file.model_copy(update={"signature": signature})
        match part:
            case {"executableCode": dict() as call}:
                is_search = str(call.get("code")).startswith(_FILE_SEARCH_CODE)
                arguments = {name: call[name] for name in ("language", "code") if name in call}
                name = "file_search" if is_search else "codeExecution"
                return self._build_call(call, name, arguments, signature)
            case {"codeExecutionResult": dict() as result}:
                return ProviderToolResult(
                    tool_call_id=self._resolve_call_id(result, "codeExecution"),
                    name="codeExecution",
                    result=parse_text(result.get("output")),
                    is_error=result.get("outcome") not in (None, "OUTCOME_OK") or None,
                    signature=signature,
                )
            case {"toolCall": dict() as call}:
                arguments = parse_object(call.get("args"))
                call_signature = signature if _is_replayable(call) else None
                return self._build_call(call, _get_tool_name(call), arguments, call_signature)
            case {"toolResponse": dict() as result}:
                name = _get_tool_name(result)
                return ProviderToolResult(
                    tool_call_id=self._resolve_call_id(result, name),
                    name=name,
                    signature=signature if _is_replayable(result) else None,
                )
        return ProviderData(
            name=parse_text(find_content_field(part)) or "part", signature=signature
        )

    def _build_call(
        self, call: JsonObject, name: str, arguments: JsonObject, signature: str | None
    ) -> ProviderToolCall:
        self.called_tools.add(name)
        call_id = parse_text(call.get("id"))
        if not call_id:
            call_id = generate_call_id()
            self._pending_call_ids[name].append(call_id)
        return ProviderToolCall(
            id=call_id,
            name=name,
            arguments=convert_arguments(arguments),
            signature=signature,
        )

    def _resolve_call_id(self, result: JsonObject, name: str) -> str:
        if call_id := parse_text(result.get("id")):
            return call_id
        pending_call_ids = self._pending_call_ids[name]
        return pending_call_ids.popleft() if pending_call_ids else generate_call_id()


def _get_tool_name(invocation: JsonObject) -> str:
    tool_type = parse_text(invocation.get("toolType")) or "tool"
    return _TOOL_NAMES.get(tool_type, tool_type.lower())


def _is_replayable(invocation: JsonObject) -> bool:
    return invocation.get("toolType") != _UNREPLAYABLE_TOOL_TYPE


def _convert_file(part: JsonObject) -> File | None:
    fields = parse_object(part.get("inlineData") or part.get("fileData"))
    data, url = parse_text(fields.get("data")), parse_text(fields.get("fileUri"))
    if not (data or url):
        return None
    return File(
        mime_type=parse_text(fields.get("mimeType")) or UNKNOWN_MEDIA_TYPE,
        data=data,
        url=None if data else url,
        name=parse_text(fields.get("displayName")),
        signature=parse_text(part.get("thoughtSignature")),
    )
