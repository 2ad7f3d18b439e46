"""Holds a request's conversation as msgspec structs, which are derived from the wire models.

An agent sends hundreds of messages with each request, and creating, reading and freeing a pydantic
model for each one is a quarter of the request's CPU time. A struct has its model's attributes but
not its class or methods. So code that reads `request.messages` tests `role` and `type`, and calls
`restore_message_models` if it needs the models.
"""

import operator
from functools import cache, reduce
from types import GenericAlias, UnionType
from typing import Annotated, Any, Final, TypeVar, Union, cast, get_args, get_origin

import msgspec
from pydantic.fields import FieldInfo

from streamweir.common.offload import has_large_body
from streamweir.common.validation_messages import validate_model
from streamweir.stream.messages import Message, UserMessage, shares_field_sets
from streamweir.stream.request import StreamRequest
from streamweir.stream.wire import JsonObject, WireModel

RequestT = TypeVar("RequestT", bound=StreamRequest)

_TAG_FIELDS: Final = ("role", "type")
_PLACEHOLDER_MESSAGES: Final = [UserMessage(content="")]
_model_by_struct: Final[dict[type, type[WireModel]]] = {}


def validate_request(model: type[RequestT], values: JsonObject) -> RequestT:
    """Like `validate_model`, but the result's `messages` are structs if they need no coercion."""
    messages = _convert_messages(values.get("messages"))
    if not messages:
        # Only pydantic coerces values and explains errors.
        return validate_model(model, values)
    request = validate_model(model, values | {"messages": _PLACEHOLDER_MESSAGES})
    vars(request)["messages"] = messages
    return request


def dump_message(message: Message) -> Any:
    """Returns `message.model_dump()`, also for a struct."""
    is_struct = type(message) in _model_by_struct
    return msgspec.to_builtins(message) if is_struct else message.model_dump()


def restore_message_models(request: RequestT) -> RequestT:
    """Returns a request that can be given to code outside the gateway."""
    if not request.messages:
        return request
    token = shares_field_sets.set(has_large_body.get())
    try:
        messages = [
            _to_model(message) if type(message) in _model_by_struct else message
            for message in request.messages
        ]
        return request.model_copy(update={"messages": messages})
    finally:
        shares_field_sets.reset(token)


def _convert_messages(messages: Any) -> list[Message] | None:
    if type(messages) is not list:
        return None
    conversation_type = _get_conversation_type()
    try:
        if not has_large_body.get():
            return cast(list[Message], msgspec.convert([messages], conversation_type).messages)
        # One call for each message, since a call holds the GIL.
        return [msgspec.convert([[item]], conversation_type).messages[0] for item in messages]
    except msgspec.ValidationError:
        return None


def _to_model(struct: Any) -> WireModel:
    return _model_by_struct[type(struct)].model_validate(msgspec.to_builtins(struct))


@cache
def _get_conversation_type() -> Any:
    """The list is wrapped, because msgspec caches the analysis of a type only on a struct."""
    fields = [("messages", _derive_type(list[Message]))]
    return msgspec.defstruct("Conversation", fields, array_like=True)


def _derive_type(annotation: Any) -> Any:
    """Replaces each wire model in `annotation` with its structs."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _derive_type(arguments[0])
    if origin is list:
        return GenericAlias(list, _derive_type(arguments[0]))
    if origin in (Union, UnionType):
        return reduce(operator.or_, map(_derive_type, arguments))
    if origin is None and issubclass(annotation, WireModel):
        return _derive_structs(annotation)
    return annotation


@cache
def _derive_structs(model: type[WireModel]) -> Any:
    """Returns a union with one struct for each tag that `model` accepts."""
    tag_field = next((name for name in _TAG_FIELDS if name in model.model_fields), None)
    tags = get_args(model.model_fields[tag_field].annotation) if tag_field else [None]
    return reduce(operator.or_, [_define_struct(model, tag_field, tag) for tag in tags])


def _define_struct(model: type[WireModel], tag_field: str | None, tag: str | None) -> type:
    infos = {name: info for name, info in model.model_fields.items() if name != tag_field}
    fields = [
        (name, _derive_type(info.annotation), _derive_default(info)) for name, info in infos.items()
    ]
    namespace: JsonObject = {tag_field: tag} if tag_field else {}
    if model.__pydantic_decorators__.model_validators:
        # A struct checks only types, so the model checks its own rules.
        namespace["__post_init__"] = _to_model
    struct = msgspec.defstruct(
        model.__name__,
        fields,
        namespace=namespace,
        tag_field=tag_field,
        tag=tag,
        rename={name: info.alias or name for name, info in infos.items()},
        forbid_unknown_fields=True,
        omit_defaults=True,
        kw_only=True,
        frozen=True,
        gc=False,
    )
    _model_by_struct[struct] = model
    return struct


def _derive_default(info: FieldInfo) -> Any:
    if info.is_required():
        return msgspec.NODEFAULT
    # The wire encoding omits only nulls, and `omit_defaults` keeps the result of a factory.
    return None if info.default is None else msgspec.field(default_factory=lambda: info.default)
