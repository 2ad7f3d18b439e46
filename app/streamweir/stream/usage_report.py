"""The queries and responses of `GET /v1/usage` and `GET /admin/usage`."""

from datetime import date
from typing import Annotated, Literal

from pydantic import Field

from streamweir.stream.wire import Omittable, WireModel

UsageDimension = Literal["day", "key", "user", "model", "tag"]
# PostgreSQL rejects NUL in text.
FilterValue = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")]


class UsageQuery(WireModel):
    """Days in UTC, both included, and at most 366 of them."""

    since: Omittable[date] = Field(default=None, description="Default: 29 days before `until`.")
    until: Omittable[date] = Field(default=None, description="Default: today.")


class UsageTotal(WireModel):
    """The four token counts are disjoint and add up to `totalTokens`."""

    requests: int = Field(description="Requests to a provider that were billed, retries included.")
    input: int
    output: int
    cache_read: int
    cache_write: int
    reasoning: int = Field(description="The part of `output` that was reported as reasoning.")
    total_tokens: int
    cost: Omittable[float] = Field(
        default=None, description="US dollars for the priced requests. Absent if none was priced."
    )
    unpriced_requests: int
    estimated_requests: int = Field(description="Requests for which the provider sent no usage.")


class DailyUsage(UsageTotal):
    day: date = Field(description="In UTC.")
    model: str = Field(description="The `provider/model` that was billed.")


class Budget(WireModel):
    """A limit that the key does not have is absent."""

    usd_per_day: Omittable[float] = None
    spent_today: float
    usd_per_month: Omittable[float] = None
    spent_this_month: Omittable[float] = None


class UsageReport(WireModel):
    """One key's usage. `data` has a row for each day and model, the newest day first."""

    key: Omittable[str] = None
    since: date
    until: date
    data: list[DailyUsage]
    total: UsageTotal
    budget: Omittable[Budget] = None


class GroupedUsageQuery(UsageQuery):
    """Days are in UTC, both included. An empty `user` or `tag` selects requests without one."""

    group_by: str = Field(
        default="key", description="Any of `key`, `model`, `user`, `tag` and `day`, with commas."
    )
    key: Omittable[FilterValue] = None
    model: Omittable[FilterValue] = None
    user: Omittable[FilterValue] = None
    tag: Omittable[FilterValue] = None
    format: Omittable[Literal["json", "csv"]] = Field(
        default=None, description="By default CSV if `Accept` has `text/csv`. CSV has every page."
    )
    cursor: Omittable[FilterValue] = Field(
        default=None, description="The previous page's `nextCursor`."
    )


class GroupedUsage(UsageTotal):
    """Has the fields of `groupBy`. One is null for requests without a key, a user or a tag."""

    day: date | None = None
    key: str | None = None
    user: str | None = None
    model: str | None = None
    tag: str | None = None


class GroupedUsageReport(WireModel):
    """The newest day first, then by key, user, model and tag."""

    since: date
    until: date
    data: list[GroupedUsage]
    total: UsageTotal = Field(description="Of all pages. It counts each request once.")
    next_cursor: Omittable[str] = None
