"""Translates a vendor's request body into a provider's, without a gateway process."""

from types import SimpleNamespace

from streamweir.api.compat.anthropic_messages.request import parse_messages_request
from streamweir.api.compat.openai_chat.request import parse_chat_request
from streamweir.api.compat.openai_responses.request import parse_responses_request
from streamweir.api.compat.request_builder import RequestBuilder
from streamweir.providers.encoding.translator import Translator
from streamweir.settings import Settings
from tests.support.request_factory import build_target
from tests.support.sdk_types import check_body

SETTINGS = Settings()
TRANSLATOR = Translator(SETTINGS)
_PARSERS = {
    "chat": parse_chat_request,
    "responses": parse_responses_request,
    "messages": parse_messages_request,
}
_ROUTER = SimpleNamespace(resolve_targets=lambda model: [build_target(model)])


def parse_request(protocol, model, **fields):
    history_field = "input" if protocol == "responses" else "messages"
    fields.setdefault(history_field, [{"role": "user", "content": "Hello."}])
    builder = RequestBuilder(_ROUTER, SETTINGS.limits)
    _PARSERS[protocol]({"model": model, **fields}, builder)
    return builder.build()


def translate_request(protocol, model, **fields):
    return TRANSLATOR.prepare(parse_request(protocol, model, **fields), build_target(model))


def translate_and_validate(protocol, model, **fields):
    """Like `translate_request`, and validates the body against the SDK's request type."""
    prepared = translate_request(protocol, model, **fields)
    check_body(build_target(model), prepared.body)
    return prepared
