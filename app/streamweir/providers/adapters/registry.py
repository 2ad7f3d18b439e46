"""The adapter for each provider API, and the request headers that all of them share."""

from collections.abc import Mapping
from importlib import import_module
from typing import Final

from streamweir import __version__
from streamweir.providers.adapters import (
    ProviderAdapter,
    anthropic_messages,
    bedrock_converse,
    gemini,
    google_interactions,
    openai_chat,
    openai_responses,
)
from streamweir.providers.provider import Provider
from streamweir.settings import Configuration
from streamweir.settings.providers import Api

ADAPTERS: Final[Mapping[Api, ProviderAdapter]] = {
    adapter.api: adapter
    for adapter in (
        anthropic_messages.ADAPTER,
        openai_responses.ADAPTER,
        openai_chat.ADAPTER,
        gemini.ADAPTER,
        google_interactions.ADAPTER,
        bedrock_converse.ADAPTER,
    )
}

COMMON_HEADERS: Final = {
    "content-type": "application/json",
    "accept": "text/event-stream",
    # A compressor would buffer the deltas.
    "accept-encoding": "identity",
    "user-agent": f"streamweir/{__version__}",
}


def import_required_modules(provider: Provider, config: Configuration) -> None:
    """Raises `ConfigError` if a package that the provider's API needs is not installed."""
    for module in ADAPTERS[provider.api].required_modules:
        try:
            import_module(module)
        except ImportError:
            package = module.partition(".")[0]
            message = f"needs the package {package}. Install it: pip install {package}"
            raise config.build_config_error(
                "providers", provider.name, "api", text=message
            ) from None


def build_headers(provider: Provider, request_headers: Mapping[str, str]) -> dict[str, str]:
    """All headers of a direct request. `provider.headers` override the built-in ones."""
    adapter = ADAPTERS[provider.api]
    headers = {**COMMON_HEADERS, **adapter.headers}
    if provider.api_key:
        headers[adapter.key_header] = adapter.key_prefix + provider.api_key
    headers |= provider.headers
    headers |= request_headers
    for name in adapter.list_headers:
        values = f"{provider.headers.get(name, '')},{request_headers.get(name, '')}"
        if unique_values := dict.fromkeys(filter(None, map(str.strip, values.split(",")))):
            headers[name] = ",".join(unique_values)
    return headers
