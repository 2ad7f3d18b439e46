"""The implementation of `streamweir check`."""

import asyncio
import json
import re
from collections.abc import Iterator
from typing import Any, Final

from streamweir.common.errors import GatewayError
from streamweir.gateway.model_list import can_list_models
from streamweir.providers.base_url_hints import add_configuration_hint
from streamweir.providers.model_discovery import fetch_model_ids
from streamweir.providers.provider import PreparedRequest, Provider
from streamweir.providers.transport.router import TransportRouter, create_transport
from streamweir.server.runner import validate_server_config
from streamweir.settings import Configuration, Settings

_PROBE_TIMEOUT_SECONDS: Final = 20
# Long enough for a quoted error and the hint that `add_configuration_hint` appends.
_MAX_MESSAGE_CHARS: Final = 700
# The userinfo and query of a URL, which may hold a secret although the setting is a plain string.
_URL_SECRET_PATTERN: Final = re.compile(r'(?<=://)[^/\s"]+(?=@)|(?<=\?)[^\s"=]+=[^\s"]+')
_MASK: Final = "**********"


async def run_diagnostics(config: Configuration) -> bool:
    """Prints the report, and returns whether every provider passed."""
    providers = validate_server_config(config).router.providers.values()
    print(f"# Settings, from {config.file or 'no file'} and the environment")
    print(*_format_settings(_mask_secrets(config.settings)), sep="\n")
    print("\n# Providers")
    transport = create_transport(config.settings.timeouts.connect)
    try:
        results = await asyncio.gather(
            *(_probe_provider(transport, provider) for provider in providers)
        )
    finally:
        await transport.close()
    for provider, (passed, detail) in zip(providers, results, strict=True):
        attributes = [provider.api, provider.base_url, "with a key" if provider.api_key else ""]
        status = "ok" if passed else "FAILED"
        print(f"{status:6} {provider.name} ({', '.join(filter(None, attributes))})")
        print(f"       {detail}")
    return all(passed for passed, _ in results)


def _mask_secrets(settings: Settings) -> dict[str, Any]:
    """Secret-typed settings mask themselves, but command arguments often hold secrets too."""
    values = settings.model_dump(mode="json", exclude_none=True)
    for server in values["mcp_servers"].values():
        if command := server.get("command"):
            command[1:] = [_MASK] * len(command[1:])
        server["args"] = [_MASK] * len(server["args"])
    return values


def _format_settings(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in table.items():
        key = prefix + (name if name.replace("-", "_").isidentifier() else json.dumps(name))
        if isinstance(value, dict):
            yield from _format_settings(value, f"{key}.")
        else:
            yield f"{key} = {_URL_SECRET_PATTERN.sub(_MASK, json.dumps(value))}"


async def _probe_provider(transport: TransportRouter, provider: Provider) -> tuple[bool, str]:
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
            if provider.signer:
                await provider.signer.sign("model", PreparedRequest({"model": "model"}))
                return True, "Has credentials. No request was sent to the provider."
            if not can_list_models(provider):
                return True, "Not contacted until a request names it."
            return True, f"Lists {len(await fetch_model_ids(transport, provider))} models."
    except TimeoutError:
        return False, f"No response within {_PROBE_TIMEOUT_SECONDS} s."
    except GatewayError as error:
        message = add_configuration_hint(provider, error).message
        # The text comes from the provider, and a terminal would interpret its control characters.
        text = "".join(filter(str.isprintable, provider.redact(message)))
        return False, f"{error.info.code}: {text[:_MAX_MESSAGE_CHARS]}"
