"""The fields that the decoder reads from Responses events, and the item that each refers to."""

from collections.abc import Mapping
from typing import Any, Final

from streamweir.providers.adapters.openai_responses.items import ItemReference
from streamweir.providers.decoding.coercion import ContentText, coerce_text, format_arguments
from streamweir.providers.decoding.decoder import EventStruct
from streamweir.stream.block_kinds import TEXT, THINKING, TOOL_CALL, BlockKind
from streamweir.stream.wire import JsonObject

KIND_BY_ITEM_TYPE: Final[Mapping[str, BlockKind]] = {
    "message": TEXT,
    "reasoning": THINKING,
    "function_call": TOOL_CALL,
}


class ItemFields(EventStruct):
    """Fields are untyped because other item types use the same names for other values."""

    type: Any = ""
    id: Any = None
    status: Any = None
    call_id: Any = None
    name: Any = None
    arguments: Any = None
    content: Any = None
    summary: Any = None
    phase: Any = None
    encrypted_content: Any = None
    action: Any = None
    namespace: Any = None


class IncompleteDetails(EventStruct):
    reason: str | None = None


class ResponseFields(EventStruct):
    id: Any = None
    model: Any = None
    status: str | None = None
    output: list[JsonObject] | None = None
    usage: Any = None
    service_tier: Any = None
    tool_usage: Any = None
    incomplete_details: IncompleteDetails | None = None
    error: Any = None


class EventFields(EventStruct):
    type: str = ""
    output_index: int | None = None
    item_id: Any = None
    call_id: Any = None
    summary_index: int | None = None
    delta: ContentText | JsonObject | None = None
    item: JsonObject | None = None
    content_index: Any = None
    annotation: Any = None
    response: ResponseFields | None = None
    text: ContentText | None = None
    arguments: Any = None
    error: Any = None
    code: Any = None
    message: Any = None
    param: Any = None


def parse_item(item: JsonObject) -> ItemFields:
    value = ItemFields(*map(item.get, ItemFields.__struct_fields__))
    if type(value.type) is not str:
        value.type = ""
    return value


def build_event_reference(kind: BlockKind, event: EventFields) -> ItemReference:
    index, item_id = event.output_index, coerce_text(event.item_id)
    if kind is not TOOL_CALL:
        return ItemReference(kind, index, item_id)
    arguments = format_arguments(event.delta or event.arguments)
    return ItemReference(kind, index, item_id, coerce_text(event.call_id), arguments)


def build_item_reference(value: ItemFields, index: int | None) -> ItemReference:
    kind = KIND_BY_ITEM_TYPE[value.type]
    if kind is not TOOL_CALL:
        return ItemReference(kind, index, coerce_text(value.id))
    arguments = format_arguments(value.arguments)
    return ItemReference(kind, index, coerce_text(value.id), coerce_text(value.call_id), arguments)
