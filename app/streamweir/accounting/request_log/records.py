"""What is recorded about a request. It has no prompt or response content."""

from typing import Final

from msgspec import Struct

from streamweir.accounting.attribution import Attribution
from streamweir.accounting.usage_totals import UsageCounters
from streamweir.gateway.request_context import Caller
from streamweir.stream import ErrorCode

# The stored categories. Each has its own limit, so that none can evict another.
OK: Final = 0
ERROR: Final = 1
ABORTED: Final = 2
REFUSED: Final = 3
REFUSED_WITHOUT_KEY: Final = 4


class AttemptRecord(Struct, gc=False, array_like=True):
    """The request log stores the fields in this order. Offsets are from the request's start."""

    provider: str
    model: str
    start_ms: int
    first_content_ms: int | None
    duration_ms: int
    provider_status: int | None
    provider_request_id: str | None
    code: ErrorCode | None
    message: str | None
    billed: UsageCounters


# Not tracked, since a batch of them would trigger the garbage collector.
class RequestRecord(Struct, gc=False):
    """An ended or refused request. A refused one has no `stream_id`, `provider` or `model`."""

    category: int
    started_at: float
    caller: Caller
    attribution: Attribution
    requested_model: str
    code: ErrorCode | None
    message: str | None
    total: UsageCounters
    attempts: list[AttemptRecord]
    warnings: tuple[str, ...] = ()
    stream_id: str = ""
    provider: str = ""
    model: str = ""
    reason: str = ""
    first_content_ms: int | None = None
    total_ms: int = 0

    @property
    def target_name(self) -> str:
        return f"{self.provider}/{self.model}" if self.provider else self.requested_model


class StoredDetails(Struct, gc=False, array_like=True):
    """The column `details`: what no filter uses."""

    route: str
    reason: str
    message: str | None
    first_content_ms: int | None
    total_ms: int
    warnings: tuple[str, ...]
    attempts: list[AttemptRecord]
