"""A client's request in its own protocol, and the body that each target receives from it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Final

from streamweir.api.compat.passthrough.access import (
    enforce_key_models,
    enforce_provider_tools,
    enforce_state_grant,
)
from streamweir.api.compat.passthrough.outbound_request import Inspection, OutboundRequest
from streamweir.api.compat.passthrough.partial_translation import (
    build_text_messages,
    translate_options,
)
from streamweir.api.compat.passthrough.prompt_size import measure_body
from streamweir.api.compat.passthrough.repairs import BodyRepairer
from streamweir.api.compat.passthrough.rules import PassthroughRules, is_token_limit
from streamweir.common.errors import GatewayError, UnsupportedRequestError
from streamweir.common.message_structs import restore_message_models
from streamweir.common.offload import has_large_body
from streamweir.common.validation_messages import validate_model
from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.gateway.keys import PROVIDER_TOOL_TYPES
from streamweir.gateway.signature_origins import SignatureOrigins
from streamweir.gateway.state_grant import has_state_grant
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.encoding.compat_options import CompatOptions, CompatRequest
from streamweir.providers.encoding.option_allowlist import OptionAllowlist
from streamweir.providers.encoding.passthrough_request import (
    PassthroughRequest,
    remove_request_source,
)
from streamweir.providers.provider import Passthrough, PreparedRequest, Target, UrlReplacement
from streamweir.providers.token_estimator import PromptSize
from streamweir.settings.catalog import ModelRules
from streamweir.stream import ErrorInfo, StreamRequest
from streamweir.stream.wire import JsonObject

# The fields of a `StreamRequest` that no provider receives.
_GATEWAY_FIELDS: Final = frozenset(
    {"model", "fallbacks", "recovery", "hedge_after_ms", "coalesce_ms", "format", "resumable"}
    | {"partial_arguments", "user", "tags"}
)
_MAX_REPAIR_COUNT: Final = 4
_UNKNOWN_OUTPUT_LIMIT: Final = 128_000
# With the default `timeouts.idle`, this allows for a model as slow as 27 tokens a second.
_TOKENS_PER_IDLE_PERIOD: Final = 8192


def accepts_passthrough(target: Target, rules: PassthroughRules) -> bool:
    return target.provider.is_passthrough and target.provider.api == rules.api


@dataclass(slots=True, kw_only=True, eq=False)
class ClientRequest:
    """The `RequestSource` of a compatible route."""

    rules: PassthroughRules
    body: JsonObject
    headers: dict[str, str]
    uses_alternate_key_header: bool
    model: str
    is_streamed: bool
    # False on the routes that count tokens or compact, which lack a generation's parameters.
    is_generation: bool
    route_path: str
    url_replacement: UrlReplacement | None
    # The same, with the client's query parameters, which a cloud does not define.
    direct_url_replacement: UrlReplacement | None
    inspection: Inspection
    snapshot: ConfigSnapshot
    key_name: str
    signature_origins: SignatureOrigins
    translate_body: Callable[[JsonObject], CompatRequest]
    # The reason why translation rejects the body, if it was tried.
    translation_error: str | None = None
    _preferred_provider: str = field(default="", init=False)

    @property
    def has_media(self) -> bool:
        return self.inspection.has_media

    def build_untranslated_request(self, *, with_text: bool) -> PassthroughRequest:
        """`with_text` adds the conversation's text, which a hook and balancing read."""
        fields: JsonObject = {"model": self.model, "extras": CompatOptions(), "source": self}
        max_tokens = self._get_parameter(self.body, "max_tokens")
        if is_token_limit(max_tokens):
            fields["maxTokens"] = max(max_tokens, 1)
        if with_text:
            fields["messages"] = build_text_messages(self.body, self.rules)
        else:
            # Validation requires a prompt, but is several times faster than `model_construct`.
            fields["prompt"] = " "
        request = validate_model(PassthroughRequest, fields)
        if not (with_text and self.snapshot.before_request_hook):
            return request
        # Otherwise one unknown block would hide the tools and parameters from the hook.
        options = translate_options(self.body, self.model, self.rules, self.translate_body)
        return request.model_copy(update=vars(options) | {"messages": request.messages})

    def prepare(
        self, target: Target, rules: ModelRules, allowlist: OptionAllowlist, without_thinking: bool
    ) -> PreparedRequest | None:
        if not accepts_passthrough(target, self.rules):
            if self.translation_error:
                raise UnsupportedRequestError(self.translation_error)
            return None
        self._preferred_provider = self._preferred_provider or target.provider.name
        outbound = OutboundRequest(
            dict(self.body),
            self._select_headers(target),
            target,
            rules,
            self.signature_origins,
            has_state_grant(self.snapshot, self.key_name),
            self._preferred_provider == target.provider.name,
            without_thinking,
        )
        self._apply_key_settings(outbound, allowlist)
        if self.rules.model_field:
            outbound.body[self.rules.model_field] = target.model
        if self.inspection.needs_history_repair:
            self.rules.repair_history(outbound)
        if without_thinking:
            outbound.add_warning(f"Earlier thinking was left out: {target} rejected its signature.")
        if self.is_generation:
            self._create_repairer().replace_rejected_fields(outbound)
            self.rules.repair_parameters(outbound)
        return self._build_prepared_request(outbound, _MAX_REPAIR_COUNT)

    def apply_hook_result(self, request: StreamRequest) -> StreamRequest:
        # The comparison needs a new translation, since the hook may have mutated a list in place.
        original = (
            self.build_untranslated_request(with_text=True)
            if self.translation_error
            else restore_message_models(self.translate_body(self.body))
        )
        body = self.body
        for name in StreamRequest.model_fields.keys() - _GATEWAY_FIELDS:
            value = getattr(request, name)
            if value == getattr(original, name):
                continue
            body = self.rules.normalize_body(body)
            if path := self.rules.parameter_paths.get(name):
                # The provider rejects these parameters on the routes that count or compact.
                body = _replace_at_path(body, path, value) if self.is_generation else body
            elif name == "system_prompt" and value and not original.system_prompt:
                system = body.get(self.rules.system_field)
                body[self.rules.system_field] = self.rules.prepend_system_prompt(system, value)
            elif self.translation_error:
                raise GatewayError(
                    "invalid_request",
                    f"The `before_request` hook changed `{name}`, so the request has to be "
                    f"translated. {self.translation_error}",
                )
            else:
                return remove_request_source(request)
        self.body = body
        return request

    def measure_prompt(self, size: PromptSize) -> None:
        measure_body(self.body, self.rules, size)

    def release_conversation(self) -> None:
        self.body.pop(self.rules.conversation_field, None)

    def _apply_key_settings(self, outbound: OutboundRequest, allowlist: OptionAllowlist) -> None:
        keys = self.snapshot.keys
        if not outbound.has_state_grant:
            enforce_state_grant(outbound, self.rules.access, allowlist)
        key = keys.by_name.get(self.key_name)
        if key and key.models is not None:
            enforce_key_models(outbound, self.rules.access, keys, self.key_name)
        if key and not PROVIDER_TOOL_TYPES.issubset(key.provider_tools):
            enforce_provider_tools(outbound, self.rules.access, keys, self.key_name)

    def _select_headers(self, target: Target) -> dict[str, str]:
        """A header that the operator configured replaces the client's, unless it is a list."""
        headers, provider = dict(self.headers), target.provider
        is_plain_key = not (
            provider.signer or provider.has_bearer_token or "authorization" in provider.headers
        )
        if self.uses_alternate_key_header and provider.api_key and is_plain_key:
            headers[self.rules.alternate_key_header] = provider.api_key
        for name in provider.headers:
            if name not in ADAPTERS[self.rules.api].list_headers:
                headers.pop(name, None)
        if not self.is_streamed:
            headers["accept"] = "application/json"
        return headers

    def _create_repairer(self) -> BodyRepairer:
        return BodyRepairer(self.rules, self.snapshot.translator, self.translate_body)

    def _get_parameter(self, body: JsonObject, name: str) -> Any:
        value: Any = body
        for key in self.rules.parameter_paths[name]:
            value = value.get(key) if type(value) is dict else None
        return value

    def _build_prepared_request(
        self, outbound: OutboundRequest, repair_count: int
    ) -> PreparedRequest:
        rules, limit = outbound.model_rules, self._get_parameter(outbound.body, "max_tokens")
        if not is_token_limit(limit):
            limit = rules.output_limit or _UNKNOWN_OUTPUT_LIMIT
        idle_periods = 0 if self.is_streamed else max(limit / _TOKENS_PER_IDLE_PERIOD, 1)
        # All the output of an unstreamed response is hidden until its end, like reasoning.
        has_hidden_output = not self.is_streamed or self.rules.may_think(outbound)
        repair = partial(self._repair_rejected_request, outbound, repair_count)
        url_replacement = self.url_replacement
        if outbound.target.provider.signer is None:
            url_replacement = self.rules.select_version(
                self.route_path, outbound.target, self.direct_url_replacement
            )
        return PreparedRequest(
            outbound.body,
            tuple(outbound.warnings),
            outbound.headers,
            max_reasoning_tokens=limit if has_hidden_output else 0,
            is_large=has_large_body.get(),
            url_replacement=url_replacement,
            passthrough=Passthrough(self.is_streamed, idle_periods, repair),
        )

    def _repair_rejected_request(
        self, rejected: OutboundRequest, repair_count: int, error: ErrorInfo
    ) -> PreparedRequest | None:
        if not repair_count:
            return None
        outbound = replace(
            rejected,
            body=dict(rejected.body),
            headers=dict(rejected.headers),
            warnings=list(rejected.warnings),
        )
        self._create_repairer().repair_from_error(outbound, error.message)
        if (outbound.body, outbound.headers) == (rejected.body, rejected.headers):
            return None
        return self._build_prepared_request(outbound, repair_count - 1)


def _replace_at_path(fields: JsonObject, path: tuple[str, ...], value: Any) -> JsonObject:
    """Returns a copy of `fields`. A `value` of None removes the field."""
    name = path[0]
    if len(path) > 1:
        nested_fields = fields.get(name)
        value = _replace_at_path(
            nested_fields if type(nested_fields) is dict else {}, path[1:], value
        )
    if value is None:
        return {key: item for key, item in fields.items() if key != name}
    return fields | {name: value}
