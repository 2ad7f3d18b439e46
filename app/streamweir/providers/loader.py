"""Builds the providers that have a key in the environment or a table in the settings."""

from collections.abc import Mapping
from typing import Final
from urllib.parse import urlsplit

from streamweir.common.errors import ConfigError
from streamweir.common.validation_messages import format_suggestion
from streamweir.providers.adapters.registry import ADAPTERS, import_required_modules
from streamweir.providers.clouds.config import build_cloud_host, resolve_cloud_config
from streamweir.providers.clouds.request_signer import create_request_signer
from streamweir.providers.headers import read_header_variable, require_variable, resolve_headers
from streamweir.providers.models.hosts import HOSTS, Host
from streamweir.providers.provider import Provider, SigningSecret
from streamweir.providers.transport.demo import DEMO_PROVIDER
from streamweir.settings import Configuration, Settings
from streamweir.settings.accounting import hash_key
from streamweir.settings.providers import Api, ProviderSettings, validate_base_url

# A caller could find a shorter key by testing guesses against an HMAC.
_MIN_SIGNING_SECRET_CHARS: Final = 24


def load_providers(config: Configuration) -> dict[str, Provider]:
    """Raises `ConfigError` for a provider that has an invalid configuration."""
    settings_by_name = config.settings.providers
    names = [name for name, host in HOSTS.items() if _is_enabled(host, config.variables)]
    providers = {
        name: _build_provider(name, settings_by_name.get(name, ProviderSettings()), config)
        for name in dict.fromkeys([*names, *settings_by_name])
    }
    for provider in providers.values():
        import_required_modules(provider, config)
    return providers | {DEMO_PROVIDER.name: providers.get(DEMO_PROVIDER.name, DEMO_PROVIDER)}


def format_enable_hint(name: str) -> str:
    """Tells the operator how to enable the known host `name`."""
    host = HOSTS[name]
    variables = host.url_variables if host.is_self_hosted else host.key_variables
    return f"Set {' or '.join(variables)} in the environment or in .env, and restart."


def _is_enabled(host: Host, variables: Mapping[str, str]) -> bool:
    if host.is_self_hosted:
        return bool(host.base_url or _find_set_variable(host.url_variables, variables))
    has_shared_key = _find_set_variable(host.shared_key_variables, variables)
    enabling_variables = host.key_variables + (host.url_variables if has_shared_key else ())
    return bool(_find_set_variable(enabling_variables, variables))


def _find_set_variable(names: tuple[str, ...], variables: Mapping[str, str]) -> str | None:
    return next((name for name in names if name in variables), None)


def _build_provider(
    name: str, provider_settings: ProviderSettings, config: Configuration
) -> Provider:
    if "/" in name or not name:
        raise config.build_config_error("providers", name, text="needs a name without a slash.")
    headers, secrets = resolve_headers(name, provider_settings, config)
    if provider_settings.cloud:
        cloud_config = resolve_cloud_config(
            name, provider_settings, _read_api_key(name, provider_settings, None, config), config
        )
        host, signer = build_cloud_host(cloud_config), create_request_signer(cloud_config, headers)
        return Provider(
            name,
            cloud_config.api,
            cloud_config.base_url,
            host,
            cloud_config.api_key,
            headers,
            signer,
            header_secrets=secrets,
            is_passthrough=_is_passthrough(provider_settings, host, cloud_config.api),
            fallback_signing_secret=_select_signing_secret(config.settings),
        )
    for field in ("region", "project", "api_version"):
        if getattr(provider_settings, field):
            raise config.build_config_error(
                "providers", name, field, text="has no effect without `cloud`."
            )
    host = _resolve_host(name, provider_settings, config)
    # A vendor's environment variables apply only to the provider with that vendor's name.
    vendor_host = HOSTS.get(name) if provider_settings.host in (None, name) else None
    base_url = (
        provider_settings.base_url
        or (vendor_host and _read_base_url_variable(vendor_host, config))
        or host.base_url
    )
    if not base_url:
        message = 'is required, as in base_url = "http://127.0.0.1:8080/v1".'
        raise config.build_config_error("providers", name, "base_url", text=message)
    if (
        host.is_self_hosted
        and host.api == (provider_settings.api or host.api)
        and not urlsplit(base_url).path
    ):
        base_url += "/v1"
    api_key = _read_api_key(name, provider_settings, vendor_host, config)
    is_implicit = host.is_self_hosted and not (
        name in config.settings.providers
        or _find_set_variable(host.url_variables, config.variables)
    )
    api = provider_settings.api or host.api
    return Provider(
        name,
        api,
        base_url,
        host,
        api_key,
        headers,
        is_implicit=is_implicit,
        header_secrets=secrets,
        is_passthrough=_is_passthrough(provider_settings, host, api),
        fallback_signing_secret=_select_signing_secret(config.settings, base_url),
        has_bearer_token=any(
            variable.endswith("_TOKEN") and config.variables.get(variable) == api_key
            for variable in (provider_settings.api_key_env or "", *host.key_variables)
        ),
    )


def _select_signing_secret(settings: Settings, base_url: str = "") -> SigningSecret:
    """Returns a secret that all replicas share and that no restricted caller has, or none."""
    keys = [key.get_secret_value() for key in (settings.admin_key, settings.api_key) if key]
    # Clients read the same variable, so `api_key` may be a listed key with restrictions.
    listed_digests = {key.sha256 for key in settings.keys.values()}
    for key in keys:
        if len(key) >= _MIN_SIGNING_SECRET_CHARS and hash_key(key.encode()) not in listed_digests:
            return SigningSecret(key)
    if settings.keys or settings.admin_key:
        return SigningSecret()
    # Every configured caller may use account state, so the secret only has to be stable.
    return SigningSecret(base_url, is_guessable=True)


def _is_passthrough(provider_settings: ProviderSettings, host: Host, api: Api) -> bool:
    """By default, only the vendor of an API and the clouds that serve it take passthrough."""
    if provider_settings.passthrough is not None:
        return provider_settings.passthrough
    vendor_host = HOSTS.get(ADAPTERS[api].vendor_host)
    return host.api == api and (host is vendor_host or provider_settings.cloud is not None)


def _resolve_host(name: str, provider_settings: ProviderSettings, config: Configuration) -> Host:
    if provider_settings.host and provider_settings.host not in HOSTS:
        hint = format_suggestion(provider_settings.host, HOSTS, "The known hosts are")
        raise config.build_config_error(
            "providers", name, "host", text=f"is not a known host. {hint}"
        )
    if host := HOSTS.get(provider_settings.host or name):
        return host
    if provider_settings.api is None:
        message = 'is required. For most compatible hosts it is api = "openai-chat".'
        raise config.build_config_error("providers", name, "api", text=message)
    return Host(provider_settings.api)


def _read_base_url_variable(host: Host, config: Configuration) -> str | None:
    variable = _find_set_variable(host.url_variables, config.variables)
    try:
        return variable and validate_base_url(config.variables[variable])
    except ValueError as error:
        raise ConfigError(f"{variable} is not usable: {error}.") from None


def _read_api_key(
    name: str, provider_settings: ProviderSettings, vendor_host: Host | None, config: Configuration
) -> str | None:
    if provider_settings.api_key_env:
        require_variable(provider_settings.api_key_env, config, "providers", name, "api_key_env")
    variable = provider_settings.api_key_env or (
        vendor_host
        and _find_set_variable(
            vendor_host.key_variables + vendor_host.shared_key_variables, config.variables
        )
    )
    if (
        not variable
        and vendor_host
        and not vendor_host.is_self_hosted
        and not provider_settings.base_url
    ):
        raise config.build_config_error(
            "providers", name, text=f"has no key. {format_enable_hint(name)}"
        )
    return read_header_variable(variable, config) if variable else None
