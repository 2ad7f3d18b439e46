"""Settings for retries, timeouts and size limits."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field

from streamweir.settings.base import SettingsSection
from streamweir.stream.wire import NotBoolean

MIB = 2**20


def _validate_size_syntax(value: Any) -> Any:
    # pydantic ignores trailing text, and would parse "1,024 MiB" as one byte.
    if isinstance(value, str) and not re.fullmatch(r"\s*[0-9]*\.?[0-9]+\s*[A-Za-z]*\s*", value):
        raise ValueError('give a number of bytes, or text such as "64 MiB"')
    return value


Count = Annotated[int, Field(ge=1), NotBoolean]
PositiveNumber = Annotated[float, Field(gt=0), NotBoolean]
NonNegativeNumber = Annotated[float, Field(ge=0), NotBoolean]
Size = Annotated[ByteSize, Field(ge=1), NotBoolean, BeforeValidator(_validate_size_syntax)]


class Retry(SettingsSection):
    """The [retry policy](resilience.md#retries-and-fallbacks)."""

    max_attempts: Count = 3
    """The number of attempts for each target."""
    base_delay: NonNegativeNumber = 0.5
    """Seconds before the second attempt. The delay doubles for each further one."""
    max_delay: NonNegativeNumber = 20
    """The longest delay between attempts, in seconds."""
    cooldown: NonNegativeNumber = 30
    """Seconds for which a failed target is tried last. 0 disables the cooldown."""


class Timeouts(SettingsSection):
    """All values are in seconds."""

    request_header: PositiveNumber = 30
    """For a client to send its headers, from connecting or from the request's first byte."""
    request_body: PositiveNumber = 30
    """Between the bytes of a request body, while the gateway is reading it."""
    connect: PositiveNumber = 10
    """To connect to a provider, including TLS."""
    first_content: PositiveNumber = 600
    """From sending a request to its first block. Reasoning can be silent for minutes. An unstreamed
    passthrough request also gets one `idle` for each 8,192 tokens of its output limit."""
    idle: PositiveNumber = 300
    """Between a provider's bytes, once content has begun."""
    ping: Annotated[PositiveNumber, Field(le=15)] = 10
    """The interval between keep-alive comments."""
    stalled_reader: PositiveNumber = 60
    """A client that reads nothing for this long is disconnected."""
    resume_grace: PositiveNumber = 30
    """A resumable stream that has no reader for this long is aborted."""
    retention: NonNegativeNumber = 300
    """How long a finished resumable stream stays readable."""
    drain: NonNegativeNumber = 30
    """How long running streams may continue after SIGTERM."""


class Limits(SettingsSection):
    """Exceeding a limit gives the HTTP status in parentheses, and an error that names the limit."""

    request_bytes: Size = ByteSize(64 * MIB)
    """The size of a request body after decompression (413)."""
    request_memory_bytes: Size = ByteSize(1280 * MIB)
    """The [memory of a worker's requests](configuration.md#request-memory) (503)."""
    json_depth: Annotated[Count, Field(le=200)] = 128
    """The nesting depth of a body (400)."""
    json_values: Count = 1_000_000
    """The number of values in a body (413)."""
    json_objects: Count = 300_000
    """The number of objects in a body (413)."""
    json_items: Count = 50_000
    """The number of items in one array or object (413). A top-level array may have as many as
    `messages`."""
    messages: Count = 100_000
    """The number of messages in a request (413)."""
    tools: Count = 1024
    """The number of tools in a request (413)."""
    upstream_event_bytes: Size = ByteSize(32 * MIB)
    """The size of one provider event. A larger one ends the stream with `too_large`."""
    response_bytes: Size = ByteSize(32 * MIB)
    """The size of a response. A larger one ends the stream with `too_large`."""
    turn_continuations: Annotated[int, Field(ge=0, le=100), NotBoolean] = 8
    """How often a [paused turn](routing.md#paused-turns) is continued."""
    open_streams: Count = 20_000
    """The number of streams in each worker (503)."""
    store_bytes: Size = ByteSize(256 * MIB)
    """The size of each worker's [stream store](resilience.md#the-stream-store)."""
