"""Measures a body that was not translated, for its reservation and its estimated usage."""

from typing import Any, Final

from streamweir.api.compat.passthrough.access import is_set
from streamweir.api.compat.passthrough.rules import PassthroughRules
from streamweir.providers.token_estimator import PromptSize
from streamweir.stream.wire import JsonObject

# An upper bound on the tokens of a number or a boolean.
_SCALAR_BYTES: Final = 8


def measure_body(body: JsonObject, rules: PassthroughRules, size: PromptSize) -> None:
    """Counts every string, so that content of an unknown type is reserved and billed too."""
    access, conversation = rules.access, body.get(rules.conversation_field)
    size.message_count += len(conversation) if type(conversation) is list else 1
    # Only the context window bounds a prompt that the provider extends from its own storage.
    size.is_unbounded |= any(
        access.fields.get(name) is is_set and is_set(body[name])
        for name in body.keys() - access.dropped_fields
    ) or any(
        access.list_restricted_parts(name, value)
        for root_name, name, value in access.iterate_objects(body)
        if root_name not in access.dropped_fields
    )
    pending: list[tuple[Any, bool]] = [(body, True)]
    while pending:
        value, may_be_media = pending.pop()
        if type(value) is str:
            size.add_text(value)
        elif type(value) is list:
            pending += [(item, may_be_media) for item in value]
        elif type(value) is not dict:
            size.opaque_bytes += _SCALAR_BYTES
        elif may_be_media and (media := rules.find_media(value)):
            size.media.append(media)
        else:
            for name, item in value.items():
                size.opaque_bytes += len(name)
                if name in rules.signature_fields and type(item) is str:
                    size.opaque_bytes += len(item)
                else:
                    pending.append((item, may_be_media and name not in access.opaque_fields))
