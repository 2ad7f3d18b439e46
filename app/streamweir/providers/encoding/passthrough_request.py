"""A request that keeps the client's own JSON, for the targets that use the client's protocol."""

from typing import TYPE_CHECKING, Annotated, Any, Protocol

from pydantic import Field

from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.providers.encoding.option_allowlist import OptionAllowlist
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.settings.catalog import ModelRules
from streamweir.stream import StreamRequest

if TYPE_CHECKING:
    from streamweir.providers.token_estimator import PromptSize


class RequestSource(Protocol):
    """The client's body and headers."""

    body: dict[str, Any]
    is_streamed: bool
    has_media: bool

    def prepare(
        self, target: Target, rules: ModelRules, allowlist: OptionAllowlist, without_thinking: bool
    ) -> PreparedRequest | None:
        """Returns None if `target` needs the translated request. Raises `GatewayError`."""

    def apply_hook_result(self, request: StreamRequest) -> StreamRequest:
        """Returns `request`, without its source if the hook's changes need translation."""

    def measure_prompt(self, size: "PromptSize") -> None: ...

    def release_conversation(self) -> None: ...


class PassthroughRequest(CompatRequest):
    """If every target takes passthrough, the body is not translated and `messages` is None."""

    # A `RequestSource`, or None.
    source: Annotated[Any, Field(exclude=True, repr=False)] = None


def get_request_source(request: StreamRequest) -> RequestSource | None:
    return request.source if type(request) is PassthroughRequest else None


def remove_request_source(request: StreamRequest) -> StreamRequest:
    """Returns a request that is translated for every target."""
    return request.model_copy(update={"source": None}) if get_request_source(request) else request
