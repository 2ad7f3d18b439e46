"""The startup banner of `serve`: the address, the providers, and an example request."""

import json
import shlex
from contextlib import suppress

from streamweir import __version__
from streamweir.common.errors import GatewayError
from streamweir.gateway.keys import KeyRegistry, get_configured_keys
from streamweir.gateway.routing import ModelRouter
from streamweir.providers.models.pricing import PriceCalculator
from streamweir.providers.transport.demo import DEMO_PROVIDER
from streamweir.settings import Configuration
from streamweir.storage.keys.records import has_had_stored_keys


def format_banner(config: Configuration, router: ModelRouter, port: int) -> str:
    host = config.settings.host
    client_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{client_host}]:{port}" if ":" in client_host else f"http://{client_host}:{port}"
    lines = [
        f"streamweir {__version__} on {url}" + (f" (listening on {host})" * (client_host != host)),
        f"Providers: {', '.join(router.providers)}",
    ]
    if router.aliases:
        lines.append(
            f"Aliases: {', '.join(_format_alias(name, router) for name in router.aliases)}"
        )
    if config.file:
        lines.append(f"Settings: {config.file}")
    lines += _format_example(config, router, url)
    if not any(provider.api_key for provider in router.providers.values()):
        lines.append("For a hosted model, put its key in .env, as in ANTHROPIC_API_KEY=...")
    return "\n".join(lines)


def _format_example(config: Configuration, router: ModelRouter, url: str) -> list[str]:
    """Shows the key's environment variable and never its value, because the banner is logged."""
    keys = get_configured_keys(config.settings)
    name, key = next(iter(keys.items()), ("", None))
    request = {
        "model": _select_example_model(config, router, name),
        "prompt": "Say hello in three languages.",
    }
    requires_key = key or has_had_stored_keys(config.settings)
    header = ' -H "Authorization: Bearer $STREAMWEIR_API_KEY"' if requires_key else ""
    curl = f"  curl -N {url}/v1/stream{header} -d {shlex.quote(json.dumps(request))}"
    if not requires_key:
        return ["", curl, ""]
    if not key:
        instruction = "With a key in your shell's STREAMWEIR_API_KEY:"
        return ["Keys: in the database (`streamweir keys list`)", "", instruction, curl, ""]
    instruction = f"With the key of `{name}` in your shell's STREAMWEIR_API_KEY:"
    return [f"Keys: {len(keys)}", "", instruction, curl, ""]


def _select_example_model(config: Configuration, router: ModelRouter, key_name: str) -> str:
    """Returns a model that the key may use, preferably a hosted model."""
    providers_with_key = [
        provider
        for provider in router.providers.values()
        if provider.api_key and provider.host.key_variables
    ]
    names = [
        f"{provider.name}/{provider.host.example_model}"
        for provider in providers_with_key
        if not provider.host.is_self_hosted
    ]
    names.append(f"{DEMO_PROVIDER.name}/echo")
    keys = KeyRegistry(config, router, PriceCalculator(config.settings))
    if (key := keys.by_name.get(key_name)) is None:
        return names[0]
    names += [*router.aliases, *(name.replace("*", "MODEL") for name in key.models or ())]
    for name in names:
        with suppress(GatewayError):
            if keys.can_use_model(key_name, name, router.resolve_model(name)):
                return name
    return names[-1]


def _format_alias(name: str, router: ModelRouter) -> str:
    unavailable_models = [
        model for model in router.aliases[name] if model.partition("/")[0] not in router.providers
    ]
    return f"{name} (no key for {', '.join(unavailable_models)})" if unavailable_models else name
