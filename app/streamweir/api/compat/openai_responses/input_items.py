"""Translates the `input` items of a Responses request."""

import re
from typing import Final

from streamweir.api.compat.compaction import add_summary
from streamweir.api.compat.openai_responses.client_tools import (
    CLIENT_OUTPUT_TYPES,
    CLIENT_TOOL_BY_CALL_TYPE,
    CLIENT_TOOLS,
    parse_client_tool_output,
)
from streamweir.api.compat.openai_responses.compaction import read_summary
from streamweir.api.compat.openai_responses.content import parse_content, parse_tool_output
from streamweir.api.compat.openai_responses.item_schema import Item
from streamweir.api.compat.openai_responses.provider_items import (
    API,
    get_provider_item_id,
    parse_vendor_item,
)
from streamweir.api.compat.openai_responses.tools import (
    TOOL_SEARCH,
    ToolParser,
    flatten_tool_name,
)
from streamweir.api.compat.provider_output import GENERATED_ID_MARKER
from streamweir.api.compat.request_builder import RequestBuilder, parse_items
from streamweir.api.compat.request_schema import (
    PROVIDER_CALL_OMITTED_WARNING,
    build_unsupported_error,
    build_unsupported_type_error,
    parse_call_arguments,
    require_field,
)
from streamweir.api.compat.signature_envelope import (
    ATOMIC_BLOCK_TYPES,
    SignatureEnvelope,
    is_signature_envelope,
)
from streamweir.common.errors import GatewayError
from streamweir.stream.json_codec import dumps
from streamweir.stream.wire import JsonObject

NO_STORAGE_MESSAGE: Final = (
    "The gateway stores nothing. Set `store: false` and send the whole `input`."
)
_UNREADABLE_COMPACTION_TEXT: Final = (
    "(The earlier conversation was compacted in a form that this model cannot read. "
    "Ask the user for anything from it that is needed.)"
)
_UNREADABLE_COMPACTION_WARNING: Final = (
    "A `compaction` item that OpenAI encrypted was not sent: only OpenAI can read it."
)
# The items of provider tools whose type does not end in `_call` or `_call_output`.
_OTHER_PROVIDER_ITEM_TYPES: Final = (
    "mcp_list_tools",
    "mcp_approval_request",
    "program",
    "program_output",
)
CALL_ITEM_TYPES: Final = ("function_call", "custom_tool_call")
OUTPUT_ITEM_TYPES: Final = ("function_call_output", "custom_tool_call_output")
_ENVELOPE_SEPARATOR: Final = re.compile(r" (?=sw1\.)")
_TEXT_REFERENCE_WARNING: Final = (
    f"Text before a tool call came as an `item_reference`. {NO_STORAGE_MESSAGE}"
)


class InputParser:
    def __init__(self, builder: RequestBuilder, tools: ToolParser) -> None:
        self.has_compaction_trigger = False
        self._builder, self._tools = builder, tools
        # Maps the client's call id to the native one, where they differ.
        self._call_ids: dict[str, str] = {}
        self._has_references = False
        # The envelope in the previous item, if it contains the atomic block that this item shows.
        self._block_envelope: SignatureEnvelope | None = None

    def parse_input(self, items: list[Item], raw_items: list[JsonObject]) -> None:
        """`raw_items` are `items` as plain JSON, from which provider items are replayed."""
        parse_items("input", zip(items, raw_items, strict=True), self._parse_item)
        if self._has_references:
            self._check_references(items)

    def _parse_item(self, pair: tuple[Item, JsonObject]) -> None:
        item, raw_item = pair
        item_type, builder = item.type, self._builder
        envelope, self._block_envelope = self._block_envelope, None
        if item_type == "message" or (item_type is None and (item.role or not item.id)):
            self._parse_message(item)
        elif item_type in CALL_ITEM_TYPES:
            self._parse_tool_call(item)
        elif item_type in OUTPUT_ITEM_TYPES:
            call_id = require_field(item.call_id, "call_id")
            content = parse_tool_output(builder, item.output)
            builder.add_tool_result(self._call_ids.pop(call_id, call_id), content)
        elif item_type == "reasoning":
            self._parse_reasoning(item)
        elif item_type is None or item_type == "item_reference":
            self._has_references = True
        elif not self._parse_client_tool_item(item, raw_item, item_type):
            self._parse_other_item(item, raw_item, item_type, envelope)
        if item.cache_control or item.prompt_cache_breakpoint:
            builder.add_last_block_cache_marker(item)

    def _parse_client_tool_item(self, item: Item, raw_item: JsonObject, item_type: str) -> bool:
        """Returns False unless `item` belongs to a vendor-defined tool that the client runs."""
        builder = self._builder
        if name := CLIENT_TOOL_BY_CALL_TYPE.get(item_type):
            call_id = require_field(item.call_id or item.id, "call_id")
            arguments = CLIENT_TOOLS[name].get_arguments(raw_item)
            builder.add_tool_call(call_id, name, arguments, self._parse_item_signature(item))
        elif item_type in CLIENT_OUTPUT_TYPES:
            builder.add_tool_result(
                require_field(item.call_id or item.id, "call_id"),
                parse_client_tool_output(item.output),
                is_error=raw_item.get("status") == "failed",
            )
        elif item_type == "tool_search_call" and _is_client_search(item):
            query, envelope = parse_call_arguments(item.arguments), self._parse_item_signature(item)
            builder.add_tool_call(item.call_id or "", TOOL_SEARCH, query, envelope)
        elif item_type == "tool_search_output" and _is_client_search(item):
            text = f"These tools can now be called: {dumps(self._load_tools(item))}"
            builder.add_tool_result(item.call_id or "", text)
        else:
            return False
        return True

    def _parse_other_item(
        self, item: Item, raw_item: JsonObject, item_type: str, envelope: SignatureEnvelope | None
    ) -> None:
        builder = self._builder
        if item_type == "additional_tools":
            self._load_tools(item)
        elif (
            item_type == "configuration_update" and item.reasoning and not (item.text or item.tools)
        ):
            builder.set_reasoning_effort(item.reasoning.effort)
        elif item_type == "compaction_trigger":
            self.has_compaction_trigger = True
        elif item_type in ("compaction", "compaction_summary"):
            self._parse_compaction(item, raw_item)
        elif item_type == "image_generation_call":
            self._parse_image(item, raw_item, envelope)
        elif envelope:
            return
        elif item_type.endswith(("_call", "_output")) or item_type in _OTHER_PROVIDER_ITEM_TYPES:
            if GENERATED_ID_MARKER not in (item.id or ""):
                self._replay_provider_item(item, raw_item)
                builder.add_cross_vendor_warning(PROVIDER_CALL_OMITTED_WARNING)
        else:
            raise build_unsupported_type_error(
                "An item", item_type, "Send messages, reasoning, calls and output."
            )

    def _replay_provider_item(self, item: Item, raw_item: JsonObject) -> None:
        # Codex removes the ids, without which OpenAI rejects these items.
        if item.id and (origin := self._builder.find_origin(API)):
            for block in parse_vendor_item(raw_item):
                self._builder.add_atomic_block(block.model_dump(), origin)

    def _parse_image(
        self, item: Item, raw_item: JsonObject, envelope: SignatureEnvelope | None
    ) -> None:
        if envelope is None and get_provider_item_id(item.id) and self._builder.find_origin(API):
            self._replay_provider_item(item, raw_item)
            return
        data, image_format = raw_item.get("result"), raw_item.get("output_format") or "png"
        if data and isinstance(data, str):
            self._builder.add_assistant_file(data, f"image/{image_format}", envelope)

    def _parse_compaction(self, item: Item, raw_item: JsonObject) -> None:
        builder, token = self._builder, require_field(item.encrypted_content, "encrypted_content")
        if is_signature_envelope(token):
            envelope = builder.parse_signature(token)
            if not (summary := envelope and read_summary(envelope)):
                raise GatewayError(
                    "invalid_request", "The `encrypted_content` of a compaction item is corrupt."
                )
            add_summary(builder, summary)
            return
        if origin := builder.find_origin(API):
            for block in parse_vendor_item(raw_item | {"type": "compaction"}):
                builder.add_atomic_block(block.model_dump(), origin)
        else:
            builder.add_user_message(_UNREADABLE_COMPACTION_TEXT)
        builder.add_cross_vendor_warning(_UNREADABLE_COMPACTION_WARNING)

    def _parse_message(self, item: Item) -> None:
        builder, role, content = self._builder, item.role, item.content
        if role == "user":
            builder.add_user_message(parse_content(builder, content))
        elif role != "assistant":
            require_field(role, "role")
            builder.add_system_message(parse_content(builder, content))
        elif isinstance(content, list):
            self._add_text(item, "".join([part.text or part.refusal or "" for part in content]))
            for part in content:
                builder.add_last_block_cache_marker(part)
        else:
            self._add_text(item, content or "")

    def _add_text(self, item: Item, text: str) -> None:
        builder = self._builder
        if item.signature and (envelopes := self._parse_text_signatures(item.signature)):
            ends = [*(envelope.position[0] for envelope in envelopes[1:]), len(text)]
            start = 0
            for envelope, end in zip(envelopes, ends, strict=True):
                builder.add_assistant_text(text[start : max(start, end)], envelope)
                if len(envelopes) > 1:
                    builder.mark_text_cited()
                start = max(start, end)
        elif item.phase or (item.id and builder.is_turn_from_api(API)):
            signature = dumps({"id": get_provider_item_id(item.id), "phase": item.phase})
            builder.add_assistant_text(text, builder.parse_signature(signature, API))
        else:
            builder.add_assistant_text(text)

    def _parse_text_signatures(self, signature: str) -> list[SignatureEnvelope]:
        """A message that joins several blocks has one envelope for each, separated by spaces."""
        tokens = _ENVELOPE_SEPARATOR.split(signature)
        return list(filter(None, map(self._builder.parse_signature, tokens)))

    def _parse_tool_call(self, item: Item) -> None:
        builder, call_id = self._builder, require_field(item.call_id, "call_id")
        if item.type == "custom_tool_call":
            arguments: JsonObject | None = {"input": item.input or ""}
        else:
            arguments = parse_call_arguments(item.arguments)
            # OpenAI matches a call to the preceding reasoning item by the item id.
            if item.id and builder.is_turn_from_api(API) and get_provider_item_id(item.id):
                call_id = self._call_ids.setdefault(call_id, f"{call_id}|{item.id}")
        name = flatten_tool_name(require_field(item.name, "name"), item.namespace)
        builder.add_tool_call(call_id, name, arguments, self._parse_item_signature(item))

    def _parse_reasoning(self, item: Item) -> None:
        if not (token := item.encrypted_content):
            return
        if not is_signature_envelope(token):
            token = dumps({"id": item.id, "encrypted_content": token})
        text = "\n\n".join(part.text or "" for part in item.summary or ())
        envelope = self._builder.parse_signature(token, API)
        self._builder.add_thinking(text, envelope)
        if envelope and envelope.kind in ATOMIC_BLOCK_TYPES:
            self._block_envelope = envelope

    def _load_tools(self, item: Item) -> list[str]:
        tools = item.tools if isinstance(item.tools, list) else ()
        names = [name for tool in tools for name in self._tools.parse_tool(tool)]
        if item.type == "tool_search_output":
            for name in names:
                self._builder.mark_tool_loaded(name)
        return names

    def _parse_item_signature(self, item: Item) -> SignatureEnvelope | None:
        return self._builder.parse_signature(item.signature) if item.signature else None

    def _check_references(self, items: list[Item]) -> None:
        """Allows an `item_reference` only to reasoning, or to text before a tool call.

        Dropping any other reference would lose content.
        """
        precedes_call = False
        for item in reversed(items):
            if item.role or item.call_id:
                precedes_call = item.type in CALL_ITEM_TYPES
            elif item.type in (None, "item_reference"):
                id_prefix = (item.id or "").partition("_")[0]
                if id_prefix == "msg" and precedes_call:
                    self._builder.add_warning(_TEXT_REFERENCE_WARNING)
                elif id_prefix != "rs":
                    raise build_unsupported_error("An `item_reference`", NO_STORAGE_MESSAGE)


def list_user_texts(items: list[Item]) -> list[list[str]]:
    """Returns the text parts of each user message."""
    return [
        [content] if isinstance(content, str) else [part.text for part in content if part.text]
        for item in items
        if item.role == "user" and (content := item.content)
    ]


def _is_client_search(item: Item) -> bool:
    return bool(item.call_id) and item.execution != "server"
