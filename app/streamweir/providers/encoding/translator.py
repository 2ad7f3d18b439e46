"""Translates a `StreamRequest` into the request body of a target, without I/O or a clock."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import UNSET

from streamweir.common.errors import GatewayError, UnsupportedRequestError
from streamweir.common.offload import is_large_request
from streamweir.common.validation_messages import format_suggestion
from streamweir.providers.adapters import ProviderAdapter
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.encoding.compat_body import build_body_with_compat_options
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.providers.encoding.history import NormalizedHistory
from streamweir.providers.encoding.normalized_messages import HistoryRules
from streamweir.providers.encoding.option_allowlist import OptionAllowlist, drop_unsupported_options
from streamweir.providers.encoding.parameters import RequestPlan, TargetProfile
from streamweir.providers.encoding.passthrough_request import get_request_source
from streamweir.providers.models.catalog import TARGET_CACHE_SIZE, Catalog
from streamweir.providers.models.hosts import HOSTS
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.settings import Settings
from streamweir.settings.providers import ProviderSettings
from streamweir.stream import StreamRequest
from streamweir.stream.wire import JsonObject


def format_skip_warning(target: Target, reason: str) -> str:
    return f"{target} was skipped: {reason}"


def has_default_summary(request: StreamRequest, target: Target, prepared: PreparedRequest) -> bool:
    """Whether `prepared.body` has a `reasoning.summary` that the gateway added, not the client."""
    return _has_summary(prepared.body) and not _has_client_summary(request, target)


def _has_client_summary(request: StreamRequest, target: Target) -> bool:
    if isinstance(request, CompatRequest):
        return request.extras.reasoning_summary is not UNSET or _has_summary(
            request.extras.passthrough_fields
        )
    options = request.provider_options
    return bool(options and _has_summary(options.get(target.provider.name, {})))


def _has_summary(fields: Mapping[str, Any]) -> bool:
    reasoning = fields.get("reasoning")
    return isinstance(reasoning, dict) and "summary" in reasoning


class _TargetEncoding(NamedTuple):
    profile: TargetProfile
    history_rules: HistoryRules
    adapter: ProviderAdapter
    allowlist: OptionAllowlist


class Translator:
    def __init__(self, settings: Settings) -> None:
        self.catalog = Catalog(settings, ADAPTERS)
        self._provider_settings = settings.providers
        self._provider_names = dict.fromkeys([*settings.providers, *HOSTS, "demo"])
        self._get_encoding = lru_cache(TARGET_CACHE_SIZE)(self._build_encoding)

    def prepare(
        self,
        request: StreamRequest,
        target: Target,
        *,
        without_thinking: bool = False,
        without_summary: bool = False,
    ) -> PreparedRequest:
        """Raises `GatewayError` if the target cannot serve `request` without changing its meaning.

        `without_thinking` omits all replayed thinking, for a retry after the provider rejected it.
        `without_summary` omits the gateway's default `reasoning.summary`, but never a client's.
        The body shares objects with `request` and with other bodies, so it must not be mutated.
        """
        if forwarded := self.prepare_forwarded(request, target, without_thinking):
            return forwarded
        profile, history_rules, adapter, allowlist = self._get_encoding(target)
        history = NormalizedHistory(
            request, target, profile.rules, history_rules, without_thinking=without_thinking
        )
        optional_tools = (
            request.extras.optional_provider_tools if isinstance(request, CompatRequest) else ()
        )
        plan = RequestPlan(request, profile, history, optional_tools)
        plan.use_default_summary = not (without_summary or _has_client_summary(request, target))
        if without_thinking:
            plan.add_warning(
                "Earlier thinking was left out", "rejected it as bound to another conversation"
            )
        if isinstance(request, CompatRequest):
            body = build_body_with_compat_options(adapter, plan, request.extras, allowlist)
            headers = adapter.build_compat_headers(plan, request.extras)
        else:
            body, headers = adapter.build_body(plan), {}
        if request.provider_options:
            body = allowlist.merge_options(
                body, self._select_provider_options(target, request.provider_options)
            )
        drop_unsupported_options(body, plan)
        return PreparedRequest(
            body,
            tuple(plan.warnings),
            headers,
            stop_sequences=plan.gateway_stop_sequences,
            max_reasoning_tokens=(plan.max_tokens or plan.rules.output_limit or 0)
            if plan.is_thinking_enabled
            else 0,
            is_large=is_large_request(request),
            has_think_tags=profile.chat.think_tags,
            tool_names=history.tool_names.build_reverse_map() if history.tool_names else {},
            tool_history=history.tool_history,
            has_account_files=history.has_account_files,
            may_have_media=history.may_have_media,
        )

    def prepare_forwarded(
        self, request: StreamRequest, target: Target, without_thinking: bool = False
    ) -> PreparedRequest | None:
        """Returns the client's own body for `target`, or None if it must be translated."""
        if (source := get_request_source(request)) is None:
            return None
        encoding = self._get_encoding(target)
        return source.prepare(target, encoding.profile.rules, encoding.allowlist, without_thinking)

    def prepare_first_supported(
        self, request: StreamRequest, targets: list[Target], without_summary: Collection[str] = ()
    ) -> tuple[list[Target], PreparedRequest]:
        """Returns `targets` from the first that supports `request`, and that target's body.

        `without_summary` names the providers that reject the default `reasoning.summary`.
        """
        skipped_targets: list[tuple[Target, str]] = []
        for target in targets:
            rejects_summary = target.provider.name in without_summary
            try:
                prepared = self.prepare(request, target, without_summary=rejects_summary)
            except UnsupportedRequestError as error:
                skipped_targets.append((target, str(error)))
                continue
            if skipped_targets:
                skip_warnings = (format_skip_warning(*entry) for entry in skipped_targets)
                prepared = replace(prepared, warnings=(*skip_warnings, *prepared.warnings))
            return targets[len(skipped_targets) :], prepared
        raise UnsupportedRequestError(skipped_targets[0][1])

    def _select_provider_options(
        self, target: Target, options: Mapping[str, JsonObject]
    ) -> JsonObject:
        for name in options:
            if name != target.provider.name and name not in self._provider_names:
                raise GatewayError(
                    "invalid_request",
                    f"`providerOptions` is keyed by provider, and `{name[:64]}` is not one. "
                    + format_suggestion(name, self._provider_names, "The providers are"),
                )
        return options.get(target.provider.name, {})

    def _build_encoding(self, target: Target) -> _TargetEncoding:
        provider = target.provider
        provider_settings = self._provider_settings.get(provider.name) or ProviderSettings()
        rules, dialect = self.catalog.get_rules(target), provider.host.chat
        if rules.chat_limit_field and "limit_field" not in dialect.model_fields_set:
            dialect = dialect.model_copy(update={"limit_field": rules.chat_limit_field})
        dialect = dialect.model_copy(update=provider_settings.chat.model_dump(exclude_unset=True))
        profile = TargetProfile(target, rules, dialect, self.catalog.has_model(target))
        adapter = ADAPTERS[provider.api]
        allowed_options = [*adapter.allowed_options.split(), *provider_settings.allow_options]
        allowlist = OptionAllowlist(provider.name, allowed_options)
        return _TargetEncoding(profile, adapter.get_history_rules(profile), adapter, allowlist)
