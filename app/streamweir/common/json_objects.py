"""Builds JSON objects for provider requests and client responses."""

from streamweir.stream.wire import JsonObject


def omit_empty_fields(**fields: object) -> JsonObject:
    return {name: value for name, value in fields.items() if value}
