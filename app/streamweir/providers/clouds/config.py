"""A cloud provider's settings, with defaults from environment variables, validated at startup."""

import dataclasses
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Final

from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.models.hosts import HOSTS, Host
from streamweir.providers.provider import PreparedRequest, SignedRequest
from streamweir.settings import Configuration
from streamweir.settings.providers import Api, Cloud, ProviderSettings

SignFunction = Callable[[str, PreparedRequest], SignedRequest]


@dataclasses.dataclass(frozen=True, slots=True)
class CloudConfig:
    cloud: Cloud
    api: Api
    base_url: str
    region: str
    project: str
    api_version: str
    api_key: str | None = dataclasses.field(repr=False)
    variables: Mapping[str, str] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, slots=True)
class _CloudRules:
    default_api: Api
    # Its provider id in genai-prices.
    price_provider_id: str
    # For each setting, the environment variables that supply its default.
    variables: Mapping[str, tuple[str, ...]]
    required_settings: tuple[str, ...]
    build_region_url: Callable[[str], str] = str
    # The modules of the `cloud` extra that its signer needs.
    sdk_modules: tuple[str, ...] = ("anthropic", "boto3", "msal", "openai")


def _build_vertex_url(region: str) -> str:
    if region in ("us", "eu"):
        return f"https://aiplatform.{region}.rep.googleapis.com"
    return f"https://{'' if region == 'global' else f'{region}-'}aiplatform.googleapis.com"


_CLOUDS: Final[Mapping[Cloud, _CloudRules]] = {
    "azure": _CloudRules(
        "openai-responses",
        "azure",
        {
            "base_url": ("AZURE_OPENAI_ENDPOINT",),
            "api_version": ("OPENAI_API_VERSION",),
            "api_key_env": ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        },
        ("base_url",),
    ),
    "bedrock": _CloudRules(
        "anthropic-messages",
        "aws",
        {
            "base_url": ("ANTHROPIC_BEDROCK_MANTLE_BASE_URL",),
            "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
            "api_key_env": ("AWS_BEARER_TOKEN_BEDROCK",),
        },
        ("region",),
        "https://bedrock-mantle.{}.api.aws/anthropic".format,
    ),
    "vertex": _CloudRules(
        "google-generative-ai",
        "google",
        {
            "region": ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"),
            "project": ("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"),
        },
        ("project", "region"),
        _build_vertex_url,
    ),
}
# For an API that its cloud serves at an endpoint of its own.
_RULES_BY_API: Final[Mapping[Api, _CloudRules]] = {
    "bedrock-converse": dataclasses.replace(
        _CLOUDS["bedrock"],
        variables={
            **_CLOUDS["bedrock"].variables,
            "base_url": ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",),
        },
        build_region_url="https://bedrock-runtime.{}.amazonaws.com".format,
        sdk_modules=(),
    ),
}


def resolve_cloud_config(
    name: str, settings: ProviderSettings, api_key: str | None, config: Configuration
) -> CloudConfig:
    assert settings.cloud is not None
    rules = _CLOUDS[settings.cloud]

    def resolve_setting(setting: str) -> str:
        configured_value = api_key if setting == "api_key_env" else getattr(settings, setting)
        variable_names = rules.variables.get(setting, ())
        value = configured_value or next(
            filter(None, map(config.variables.get, variable_names)), ""
        )
        if not value and setting in rules.required_settings:
            alternatives = " or ".join(variable_names)
            message = f"is required on {settings.cloud}, unless {alternatives} is set."
            raise config.build_config_error("providers", name, setting, text=message)
        return value

    api = settings.api or rules.default_api
    if settings.cloud not in ADAPTERS[api].clouds:
        apis = [adapter.api for adapter in ADAPTERS.values() if settings.cloud in adapter.clouds]
        apis.sort(key=lambda api: api != rules.default_api)
        message = f"on {settings.cloud} is one of: {', '.join(apis)}."
        raise config.build_config_error("providers", name, "api", text=message)
    rules = _RULES_BY_API.get(api, rules)
    if not all(map(find_spec, rules.sdk_modules)):
        message = 'needs the clouds\' SDKs. Install the `cloud` extra: pip install ".[cloud]".'
        raise config.build_config_error("providers", name, "cloud", text=message)
    # Entra ID is opt-in, since a missing key would otherwise start a slow credential search.
    uses_entra = config.variables.get("AZURE_TOKEN_CREDENTIALS")
    if settings.cloud == "azure" and not (resolve_setting("api_key_env") or uses_entra):
        message = (
            "is required on azure, unless AZURE_OPENAI_API_KEY or AZURE_OPENAI_AD_TOKEN is set, "
            "or AZURE_TOKEN_CREDENTIALS says how to sign in with Entra ID."
        )
        raise config.build_config_error("providers", name, "api_key_env", text=message)
    key_file = config.variables.get("GOOGLE_APPLICATION_CREDENTIALS")
    if settings.cloud == "vertex" and key_file and not Path(key_file).is_file():
        message = "uses GOOGLE_APPLICATION_CREDENTIALS, which names no file."
        raise config.build_config_error("providers", name, text=message)
    base_url = resolve_setting("base_url").rstrip("/") or rules.build_region_url(
        resolve_setting("region")
    )
    return CloudConfig(
        settings.cloud,
        api,
        base_url,
        resolve_setting("region"),
        resolve_setting("project"),
        resolve_setting("api_version"),
        resolve_setting("api_key_env") or None,
        config.variables,
    )


def build_cloud_host(cloud_config: CloudConfig) -> Host:
    """The model vendor's `Host`, with the cloud's prices."""
    adapter = ADAPTERS[cloud_config.api]
    host = HOSTS[adapter.vendor_host] if adapter.vendor_host else Host(adapter.api)
    rules = adapter.cloud_model_rules or host.rules
    price_provider_id = _CLOUDS[cloud_config.cloud].price_provider_id
    return dataclasses.replace(
        host, price_provider_id=price_provider_id, rules=rules, key_variables=()
    )
