"""The queries and responses of `GET /admin/requests` and `GET /admin/stats`."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from streamweir.stream.errors import ErrorCode
from streamweir.stream.usage_report import FilterValue, UsageTotal
from streamweir.stream.wire import Omittable, WireModel

RequestOutcome = Literal["ok", "error", "aborted", "refused"]
StatsPeriod = Literal["24h", "7d", "30d", "90d"]
StatsDimension = Literal["key", "model", "user"]


class RequestLogQuery(WireModel):
    """A request must match every filter that is given."""

    id: Omittable[FilterValue] = Field(default=None, description="A request id or a stream id.")
    key: Omittable[FilterValue] = None
    model: Omittable[FilterValue] = Field(
        default=None, description="Matches `model` or `requestedModel`."
    )
    user: Omittable[FilterValue] = None
    tag: Omittable[FilterValue] = None
    outcome: Omittable[RequestOutcome | Literal["admitted"]] = Field(
        default=None, description="`admitted` is every outcome but `refused`."
    )
    code: Omittable[ErrorCode] = None
    status: Omittable[Annotated[int, Field(ge=100, le=599)]] = None
    since: Omittable[datetime] = Field(default=None, description="Included. UTC if it has no zone.")
    until: Omittable[datetime] = Field(default=None, description="Excluded. UTC if it has no zone.")
    limit: Annotated[int, Field(ge=1, le=1000)] = 100
    cursor: Omittable[Annotated[int, Field(ge=0, lt=2**63)]] = Field(
        default=None, description="The previous page's `nextCursor`."
    )


class LoggedError(WireModel):
    code: ErrorCode
    message: str = Field(description="Text that may quote the request or response is `[…]`.")


class LoggedAttempt(WireModel):
    """One request to a provider. Offsets are from the request's `time`."""

    model: str = Field(description="`provider/model`.")
    start_ms: int
    first_content_ms: Omittable[int] = Field(default=None, description="An offset, as `startMs`.")
    duration_ms: int
    provider_status: Omittable[int] = None
    provider_request_id: Omittable[str] = None
    error: Omittable[LoggedError] = None
    total_tokens: int
    cost: Omittable[float] = None


class LoggedRequest(WireModel):
    """One model call, or one request that the gateway refused."""

    id: str = Field(description="The `x-request-id`, which a session run's model calls share.")
    sequence: str = Field(description="Unique, and ascending with `time`.")
    stream_id: Omittable[str] = None
    time: datetime = Field(description="When the request was admitted or refused.")
    route: Omittable[str] = Field(default=None, description="Absent for a request in process.")
    status: Omittable[int] = Field(default=None, description="The gateway's HTTP status.")
    key: Omittable[str] = None
    user: Omittable[str] = None
    tags: list[str]
    model: Omittable[str] = Field(
        default=None, description="The last `provider/model` tried, or else `requestedModel`."
    )
    requested_model: Omittable[str] = None
    outcome: RequestOutcome
    stop_reason: Omittable[str] = None
    error: Omittable[LoggedError] = None
    first_content_ms: Omittable[int] = None
    total_ms: int
    cost: Omittable[float] = Field(default=None, description="US dollars, over all attempts.")
    usage: UsageTotal
    warnings: list[str]
    attempts: list[LoggedAttempt]


class RequestList(WireModel):
    """Newest first."""

    data: list[LoggedRequest]
    next_cursor: Omittable[str] = None


class StatsQuery(WireModel):
    """Give at most one of `groupBy`, `key`, `model` and `user`."""

    period: StatsPeriod = Field(
        default="24h", description="It ends now. `24h` has hourly points, and the others daily."
    )
    group_by: Omittable[StatsDimension] = None
    key: Omittable[FilterValue] = None
    model: Omittable[FilterValue] = None
    user: Omittable[FilterValue] = None
    order_by: Literal["cost", "requests", "errors", "refusals", "firstContentMs"] = "cost"
    limit: Annotated[int, Field(ge=1, le=200)] = 20


class StatsTotal(WireModel):
    requests: int = Field(description="Admitted requests that have ended, with those that failed.")
    errors: int
    refusals: int
    total_tokens: int
    cost: float
    first_content_ms: Omittable[float] = Field(default=None, description="The mean.")


class StatsPoint(StatsTotal):
    time: datetime = Field(description="The start of the hour, or of the day in UTC.")


class StatsGroup(StatsTotal):
    name: str = Field(description="Empty for requests without a key, model or user.")


class StatsReport(WireModel):
    interval: Literal["hour", "day"]
    total: StatsTotal
    series: list[StatsPoint] = Field(description="Oldest first, with no gaps.")
    groups: list[StatsGroup] = Field(description="With `groupBy`: the highest by `orderBy`.")
