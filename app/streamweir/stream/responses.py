"""The JSON response bodies of the stream routes."""

from typing import Literal

from streamweir.stream.errors import ErrorInfo
from streamweir.stream.messages import AssistantMessage, AssistantTurn
from streamweir.stream.wire import Omittable, WireModel


class ErrorBody(WireModel):
    """`message` holds the partial response, if a generation had started."""

    error: ErrorInfo
    message: Omittable[AssistantMessage] = None


class StreamCreated(WireModel):
    """`url` needs no header, is valid only for this stream, and expires with it."""

    id: str
    url: str


class StreamStatus(WireModel):
    """While the stream runs, `message` holds only the content so far."""

    status: Literal["running", "done", "error"]
    message: AssistantTurn
    error: Omittable[ErrorInfo] = None
