"""A configured provider, a target model on it, and a request encoded for that target."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from streamweir.providers.models.hosts import Host
from streamweir.settings.providers import Api
from streamweir.stream import ErrorInfo
from streamweir.stream.messages import AtomicBlock

_REDACTED = "[redacted]"
_MIN_SECRET_LENGTH = 6
_MASKED_KEY = re.compile(r"(?<![\w*-])[\w-]{2,40}\*{4,}[\w-]+")


class SignedRequest(NamedTuple):
    url: str
    headers: Mapping[str, str]
    body: bytes


class RequestSigner(Protocol):
    """For a provider whose URL and credentials are not the same for every request."""

    @property
    def secrets(self) -> Collection[str]: ...

    async def sign(self, model: str, prepared: "PreparedRequest") -> SignedRequest: ...


@dataclass(slots=True, repr=False)
class SigningSecret:
    """Mutable, because a gateway can get its first restricted key without a reload."""

    value: str = ""
    # Whether a caller could guess `value`, which is safe only while no key is restricted.
    is_guessable: bool = False

    def discard_if_guessable(self) -> None:
        if self.is_guessable:
            self.value, self.is_guessable = "", False


@dataclass(frozen=True, slots=True, eq=False)
class Provider:
    name: str
    api: Api
    base_url: str
    host: Host
    api_key: str | None = field(default=None, repr=False)
    # Sent with every request, by lowercase name. They override the built-in headers.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    signer: RequestSigner | None = None
    # True for a default that was not configured. It is contacted only when a request names it.
    is_implicit: bool = False
    # The values in `headers` that are redacted like the key.
    header_secrets: tuple[str, ...] = field(default=(), repr=False)
    # If not empty, the provider has only these models, and its model list is never requested.
    static_model_ids: tuple[str, ...] = ()
    # Whether a compatible route of this provider's API forwards requests and responses unchanged.
    is_passthrough: bool = False
    # Whether `api_key` is an OAuth token, which is valid only in `Authorization`.
    has_bearer_token: bool = False
    # Keys the HMAC in block signatures if the provider has no static credential.
    fallback_signing_secret: SigningSecret = field(default_factory=SigningSecret)

    def redact(self, text: str) -> str:
        """Replaces this provider's secrets in `text`, including partly masked keys."""
        secrets = [self.api_key or ""]
        if self.header_secrets or self.signer:
            secrets += (*self.header_secrets, *(self.signer.secrets if self.signer else ()))
            # Longest first, since one secret may contain another.
            secrets.sort(key=len, reverse=True)
        for secret in secrets:
            # A placeholder such as "x" or "none" is not a secret, and would match ordinary words.
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, _REDACTED)
        return _MASKED_KEY.sub(_REDACTED, text) if "****" in text else text


class Target(NamedTuple):
    provider: Provider
    model: str

    def __str__(self) -> str:
        return f"{self.provider.name}/{self.model}"


class UrlReplacement(NamedTuple):
    """Derives the URL of another endpoint from the URL of the API's streaming endpoint."""

    old: str
    new: str

    def apply_to(self, url: str) -> str:
        """Replaces the last occurrence of `old`."""
        return self.new.join(url.rsplit(self.old, 1))


class Passthrough(NamedTuple):
    """The settings of an attempt whose response is forwarded instead of translated."""

    is_streamed: bool
    # An unstreamed response has no content until its end, so this many `timeouts.idle` are added
    # to `timeouts.first_content`.
    extra_idle_periods: float
    # Returns a request without the cause of an HTTP error, or None. It may block.
    repair_rejected_request: Callable[[ErrorInfo], "PreparedRequest | None"]


class ProviderToolHistory(NamedTuple):
    """The facts about replayed provider tools that a later response refers to without repeating."""

    # Tool names by call id, since a result can follow its call in the next response.
    call_names: dict[str, str]
    # The URLs of fetched pages by title.
    page_urls: dict[str, str]

    def record_block(self, block: AtomicBlock) -> None:
        if block.type == "providerToolCall":
            self.call_names[block.id] = block.name
        elif block.type == "providerToolResult" and block.name == "webFetch":
            self.page_urls.update(
                (page.title, page.url) for page in block.sources or () if page.title
            )


# Not frozen, which would make it five times as slow to create.
@dataclass(slots=True)
class PreparedRequest:
    """The provider's request body, with the metadata needed to send it and decode the response.

    Attempts share it, so it must not be mutated.
    """

    body: Mapping[str, Any]
    warnings: tuple[str, ...] = ()
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Stop sequences that the provider cannot apply, so the gateway does.
    stop_sequences: tuple[str, ...] = ()
    # An upper bound on reasoning tokens, of which the stream contains at most a summary.
    max_reasoning_tokens: int = 0
    # Whether serializing `body` in a single call would block the event loop.
    is_large: bool = False
    # The `think_tags` setting of the target's chat dialect.
    has_think_tags: bool = False
    # Maps the name in `body` to the client's name, for each tool that had to be renamed.
    tool_names: Mapping[str, str] = field(default_factory=dict)
    tool_history: ProviderToolHistory | None = None
    # Whether `body` has a URL that the provider resolves to a file in the operator's account.
    has_account_files: bool = False
    # False if the request is known to have no media or file block.
    may_have_media: bool = True
    # On a cloud it applies after signing, so it cannot be used with a SigV4 signature.
    url_replacement: UrlReplacement | None = None
    passthrough: Passthrough | None = None
