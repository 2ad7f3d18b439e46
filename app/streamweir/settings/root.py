"""Every setting, with its default."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from streamweir.settings.accounting import ApiKey, DatabaseUrl, Key, Telemetry
from streamweir.settings.catalog import CatalogEntry, Price
from streamweir.settings.limits import Count, Limits, Retry, Timeouts
from streamweir.settings.providers import Alias, ProviderSettings
from streamweir.settings.sessions import Hooks, McpServer, Sessions
from streamweir.settings.valkey import ValkeyUrl
from streamweir.stream.wire import NotBoolean

ENV_PREFIX = "STREAMWEIR_"


def _parse_string_list(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return msgspec.json.decode(value)
    return [item.strip() for item in value.split(",") if item.strip()]


def _normalize_origin(value: str) -> str:
    """Normalize `value` to the form of a browser's `Origin` header."""
    if value == "*":
        return value
    parts = urlsplit(value.lower())
    if not parts.scheme or not parts.hostname or parts.path.strip("/") or "*" in value:
        raise ValueError("give a scheme and a host, as in https://app.example.com")
    default_port = {"http": ":80", "https": ":443"}.get(parts.scheme, "")
    return f"{parts.scheme}://{parts.netloc.removesuffix(default_port)}"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_nested_delimiter="__",
        extra="forbid",
        frozen=True,
    )

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback requires an API key, `admin_key` or
    `allow_anonymous`."""
    port: Annotated[int, Field(ge=0, le=65535), NotBoolean] = 8000
    """The port to listen on. 0 selects a free port."""
    workers: Count = 1
    """The number of processes. More than one requires `valkey_url`."""
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        BeforeValidator(lambda value: str(value).lower()),
    ] = "info"
    """`warning` and `error` omit the lines for streams and refusals."""
    valkey_url: ValkeyUrl | None = None
    """The Valkey or Redis server through which [replicas](replicas.md) share streams and limits."""
    database_url: DatabaseUrl | None = None
    """The [database](database.md). The default is a SQLite file in the user's data directory."""
    persist_streams: bool = True
    """Without Valkey, whether resumable streams are [saved at shutdown](resilience.md#restarts).
    `false` also erases saved streams."""
    api_key: ApiKey | None = None
    """An [API key](keys.md) with no limits, named `default`. It must not be enclosed in quotes."""
    admin_key: ApiKey | None = None
    """Grants [`/admin`](admin.md) and nothing else. It must differ from every API key."""
    keys: dict[str, Key] = {}
    allow_anonymous: bool = False
    """Whether a gateway without keys serves other machines. A reload can turn it off, but not
    on."""
    cors_origins: Annotated[
        list[Annotated[str, AfterValidator(_normalize_origin)]],
        NoDecode,
        BeforeValidator(_parse_string_list),
    ] = []
    """The origins whose pages may call the gateway. In a variable, separate them with commas."""
    providers: dict[str, ProviderSettings] = {}
    models: dict[str, Alias] = {}
    catalog: dict[str, CatalogEntry] = {}
    prices: dict[str, Price] = {}
    retry: Retry = Retry()
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    telemetry: Telemetry = Telemetry()
    sessions: Sessions = Sessions()
    mcp_servers: dict[str, McpServer] = {}
    hooks: Hooks = Hooks()

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # `load_config` merges the sources itself, so that an error can name its source.
        return (init_settings,)
