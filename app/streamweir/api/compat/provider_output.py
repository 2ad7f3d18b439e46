"""Reads provider tool calls and files for the protocols, whichever provider produced them."""

from typing import Final

from streamweir.common.data_urls import build_data_url
from streamweir.stream.json_codec import dumps
from streamweir.stream.messages import File, ProviderToolCall
from streamweir.stream.wire import JsonObject

# Identifies an id that the gateway generated. The vendors' ids are alphanumeric after the prefix.
GENERATED_ID_MARKER: Final = "_sw"


def get_string_arguments(call: ProviderToolCall, *names: str) -> list[str]:
    """Returns the strings of the first argument in `names` that has any."""
    for name in names:
        value = (call.arguments or {}).get(name)
        values = value if isinstance(value, list) else [value]
        if strings := [item for item in values if item and isinstance(item, str)]:
            return strings
    return []


def get_search_queries(call: ProviderToolCall) -> list[str]:
    """OpenAI's search also opens pages, and then has a `url` instead of a query."""
    return get_string_arguments(call, "queries", "query", "url")


def list_fetched_urls(call: ProviderToolCall) -> list[str]:
    return get_string_arguments(call, "url", "urls")


def get_fetched_url(call: ProviderToolCall) -> str:
    """For a protocol whose fetch has one URL."""
    return next(iter(list_fetched_urls(call)), "")


def get_executed_code(call: ProviderToolCall) -> str:
    """A call that is not code, such as a file edit in the sandbox, is shown as its arguments."""
    arguments = call.arguments or {}
    if "path" in arguments:
        return dumps(arguments)
    return "\n".join(get_string_arguments(call, "code", "command", "commands")) or dumps(arguments)


def is_inline_image(file: File) -> bool:
    return bool(file.data) and file.mime_type.startswith("image/")


def get_file_url(file: File) -> str | None:
    """Returns a data URL for inline data, and None for a file that has only a `file_id`."""
    return build_data_url(file.mime_type, file.data) if file.data else file.url


def encode_file(file: File) -> JsonObject:
    """Returns an entry of `files`, the extra field for a file that a protocol has no form for."""
    return file.model_dump(exclude={"signature"})
