"""Settings for API keys, the database URL and telemetry."""

import hashlib
import re
import secrets
from typing import Annotated, Final, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, HttpUrl, SecretStr

from streamweir.settings.base import SettingsSection
from streamweir.settings.limits import Count, NonNegativeNumber
from streamweir.stream.request import ProviderToolType
from streamweir.stream.wire import QUOTED_KEY_HINT, coerce_to_list, is_quoted

# The key name under which the usage of `api_key` is recorded.
DEFAULT_KEY_NAME: Final = "default"
KEY_NAME_PATTERN: Final = re.compile(r"[A-Za-z0-9_.@-]{1,64}")
KEY_NAME_HINT: Final = "a key's name is up to 64 ASCII letters, digits and _ . @ -"
SQLITE_PREFIX: Final = "sqlite:///"


def generate_key() -> str:
    return f"sw-{secrets.token_urlsafe(32)}"


def format_owner(key_name: str, key_id: str) -> str:
    """The identity that streams and sessions belong to. Only a stored key has a `key_id`."""
    return f"{key_name}#{key_id}" if key_id else key_name


def hash_key(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _validate_api_key(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if is_quoted(text):
        raise ValueError(f"the key is enclosed in quotes: {QUOTED_KEY_HINT}")
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("give ASCII text with no spaces, because it is sent in a header")
    return SecretStr(text)


def _normalize_database_url(url: SecretStr) -> SecretStr:
    scheme, _, remainder = url.get_secret_value().strip().partition("://")
    # SQLAlchemy's URLs name a driver, as in postgresql+asyncpg.
    dialect = scheme.lower().partition("+")[0]
    if dialect in ("postgresql", "postgres"):
        return SecretStr("postgresql://" + re.sub(r"(?<=[?&])ssl=", "sslmode=", remainder))
    if dialect == "sqlite" and remainder.startswith("/") and remainder[1:] not in ("", ":memory:"):
        return SecretStr(f"sqlite://{remainder}")
    raise ValueError("give postgresql://USER:PASSWORD@HOST/NAME, or sqlite:///PATH for a file")


def _validate_key_digest(value: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", value):
        raise ValueError("give the 64 hex digits that `streamweir keys new` prints, not the key")
    return value.lower()


ApiKey = Annotated[SecretStr, AfterValidator(_validate_api_key)]
DatabaseUrl = Annotated[SecretStr, AfterValidator(_normalize_database_url)]
Budget = Annotated[NonNegativeNumber, Field(le=1_000_000)]
Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(coerce_to_list)]


class Key(SettingsSection):
    """An [API key](keys.md). An unset limit does not apply."""

    sha256: Annotated[str, AfterValidator(_validate_key_digest)]
    """The key's SHA-256 digest, in hex."""
    models: Names | None = None
    """The allowed aliases and `provider/model` patterns, in which `*` matches any text. Unset
    allows all, and `[]` none."""
    requests_per_minute: Count | None = None
    """The maximum number of admitted requests in any 60 seconds."""
    concurrent_streams: Count | None = None
    """The maximum number of responses in progress. Readers of a resumable stream do not count."""
    usd_per_day: Budget | None = None
    """The budget for each UTC day. 0 allows only free models."""
    usd_per_month: Budget | None = None
    """The budget for each UTC calendar month."""
    mcp_servers: Names = Field(default_factory=list)
    """The MCP servers that the key's sessions may use."""
    provider_tools: Annotated[tuple[ProviderToolType, ...], BeforeValidator(coerce_to_list)] = (
        get_args(ProviderToolType)
    )
    """The provider tools that the key may use."""
    allow_provider_state: bool = False
    """Whether the key may use the [provider account's state](passthrough.md#account-state),
    including Gemini's Files API, or a more expensive tier in passthrough. `api_key` always may."""
    metrics_by_key: bool = False
    """Whether `/metrics` shows this key the series of other keys."""

    @property
    def has_budget(self) -> bool:
        return self.usd_per_day is not None or self.usd_per_month is not None

    @property
    def is_limited(self) -> bool:
        return bool(self.requests_per_minute or self.concurrent_streams or self.has_budget)


class RequestLogSettings(SettingsSection):
    """Retention of the [request log](request-log.md)."""

    retention_days: Annotated[NonNegativeNumber, Field(le=36_500)] = 30
    """Older entries are deleted each minute. 0 stores no entries."""
    max_entries: Annotated[Count, Field(ge=10, le=10**9)] = 1_000_000
    """The number of entries kept for each of the outcomes `ok`, `error` and `aborted`. Refusals
    with a key and refusals without one each get a tenth of it."""


class Telemetry(SettingsSection):
    """[Logs and traces](observability.md)."""

    log_format: Literal["auto", "json", "text"] = "auto"
    """`auto` is text on a terminal and JSON elsewhere."""
    otlp_endpoint: HttpUrl | None = None
    """An OpenTelemetry collector's OTLP/HTTP address. Setting it enables tracing."""
    otlp_headers: dict[str, SecretStr] = Field(default_factory=dict)
    """Headers to send to the collector."""
    request_log: RequestLogSettings = RequestLogSettings()
