"""The client's exceptions. Each one carries an `ErrorInfo`."""

from streamweir.stream import AssistantTurn, ErrorInfo


class StreamweirError(Exception):
    def __init__(self, error: ErrorInfo, *details: object) -> None:
        # Unpickling, as between worker processes, needs every constructor argument in `args`.
        super().__init__(error, *details)
        self.error = error

    def __str__(self) -> str:
        return self.error.message


class RefusedError(StreamweirError):
    """The gateway, or a proxy in front of it, rejected the request with an HTTP error status."""

    def __init__(self, error: ErrorInfo, status: int) -> None:
        super().__init__(error, status)
        self.status = status


class ConnectionFailedError(StreamweirError):
    """The gateway was unreachable, or a stream was disconnected and could not be resumed."""

    def __init__(self, error: ErrorInfo, was_sent: bool = True) -> None:
        super().__init__(error, was_sent)
        self.was_sent = was_sent


class ResponseError(StreamweirError):
    """The response ended with an error. `message` holds the partial response."""

    def __init__(self, error: ErrorInfo, message: AssistantTurn) -> None:
        super().__init__(error, message)
        self.message = message


def build_aborted_error(message: str) -> ErrorInfo:
    return ErrorInfo(code="aborted", message=message, retryable=False)


def build_connection_failed_error(message: str, *, was_sent: bool = True) -> ConnectionFailedError:
    error = ErrorInfo(code="unavailable", message=message, retryable=True)
    return ConnectionFailedError(error, was_sent)


def build_truncated_stream_error() -> ConnectionFailedError:
    return build_connection_failed_error("The stream ended before its last event.")


def build_cancelled_before_start_error() -> StreamweirError:
    return StreamweirError(build_aborted_error("The stream was cancelled before it started."))


def build_malformed_response_error(message: str) -> StreamweirError:
    hint = "Check that the URL is that of a streamweir gateway with a compatible version."
    error = ErrorInfo(code="upstream_malformed", message=f"{message} {hint}", retryable=False)
    return StreamweirError(error)
