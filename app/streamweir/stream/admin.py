"""The bodies of `/admin/keys`, `/admin/streams` and `/admin/providers`."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, BeforeValidator, Field, StringConstraints

from streamweir.stream import ErrorCode
from streamweir.stream.request import ProviderToolType
from streamweir.stream.wire import NotBoolean, Omittable, WireModel, coerce_to_list

_NAME_CONSTRAINTS = StringConstraints(
    strip_whitespace=True, min_length=1, max_length=512, pattern=r"^[^\x00-\x1f]*$"
)
_Names = Annotated[
    list[Annotated[str, _NAME_CONSTRAINTS]],
    Field(max_length=1000),
    BeforeValidator(coerce_to_list),
]
_Count = Annotated[int, Field(ge=1, le=2**31 - 1), NotBoolean]
_Dollars = Annotated[float, Field(ge=0, le=1_000_000, allow_inf_nan=False), NotBoolean]
_ProviderTools = Annotated[
    list[ProviderToolType], Field(max_length=100), BeforeValidator(coerce_to_list)
]


class KeySettings(WireModel):
    """An absent limit does not apply. In a `PATCH`, null restores a setting's default."""

    expires_at: Omittable[Annotated[AwareDatetime, NotBoolean]] = Field(
        default=None, description="An RFC 3339 time with an offset, or a Unix time."
    )
    models: Omittable[_Names] = Field(
        default=None, description="Aliases and `provider/model` patterns. Default: all models."
    )
    requests_per_minute: Omittable[_Count] = None
    concurrent_streams: Omittable[_Count] = None
    usd_per_day: Omittable[_Dollars] = None
    usd_per_month: Omittable[_Dollars] = None
    mcp_servers: Omittable[_Names] = Field(default=None, description="Default: none.")
    provider_tools: Omittable[_ProviderTools] = Field(default=None, description="Default: all.")
    allow_provider_state: Omittable[bool] = None
    metrics_by_key: Omittable[bool] = None


class NewKey(KeySettings):
    name: str = Field(description="Up to 64 ASCII letters, digits and `_ . @ -`.")


class KeySecret(WireModel):
    name: str
    key: str = Field(description="Shown only in this response.")


class KeyInfo(KeySettings):
    """A key's settings, without the key or its hash. A setting that was not given is absent."""

    name: str
    source: Literal["database", "config"] = Field(
        description="A `config` key is from the TOML file or the environment, and is read-only."
    )
    status: Literal["active", "expired", "shadowed"] = Field(
        description="A `shadowed` key is refused, because a `config` key has its name."
    )
    created_at: Omittable[datetime] = None


class KeyList(WireModel):
    """In order of name."""

    data: list[KeyInfo]
    total: int = Field(description="The number of keys that match, including those on other pages.")


class KeyQuery(WireModel):
    search: Omittable[str] = Field(default=None, description="Part of a name, in any case.")
    after: Omittable[str] = Field(default=None, description="The last name of the previous page.")
    limit: Omittable[_Count] = Field(default=None, description="Default: all keys.")


class LiveStreamQuery(WireModel):
    key: Omittable[str] = Field(default=None, description="Only the streams of this key name.")


class LiveStream(WireModel):
    id: str
    kind: Literal["response", "run", "embeddings"]
    key: Omittable[str] = None
    model: str = Field(description="As requested.")
    user: Omittable[str] = None
    request_id: str
    started_at: datetime
    replica: str = Field(description="The host name and process id.")


class LiveStreamList(WireModel):
    """The newest 1,000 streams, newest first."""

    data: list[LiveStream]
    total: int
    is_complete: bool = Field(description="False if a replica or Valkey did not respond.")


class UnavailableModel(WireModel):
    model: str = Field(description="Without the provider's name.")
    reason: Literal["cooldown", "exhausted"] = Field(
        description="`exhausted`: the provider reported that its rate limit is used up."
    )
    until: datetime


class ProviderFailure(WireModel):
    at: datetime
    model: str = Field(description="Without the provider's name.")
    code: ErrorCode
    status: Omittable[int] = Field(default=None, description="The provider's HTTP status.")
    request_id: Omittable[str] = Field(default=None, description="The provider's request id.")


class ProviderHealth(WireModel):
    """The counts are of attempts in the last 15 minutes, on all replicas."""

    name: str
    api: str
    status: Literal["idle", "healthy", "degraded", "failing"]
    attempt_count: int
    failure_count: int = Field(description="Excludes errors that the request itself caused.")
    unavailable_models: list[UnavailableModel]
    recent_failures: list[ProviderFailure] = Field(description="Up to 10, newest first.")


class ProviderHealthList(WireModel):
    data: list[ProviderHealth]
    is_complete: bool = Field(description="False if a replica or Valkey did not respond.")
