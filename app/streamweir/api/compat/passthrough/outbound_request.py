"""The body for one target while it is being repaired, and the signatures that it may keep."""

from dataclasses import dataclass, field

from streamweir.api.compat.signature_envelope import (
    SignatureOrigin,
    decode_signature_envelope,
    is_signature_envelope,
)
from streamweir.gateway.signature_origins import SignatureOrigins
from streamweir.providers.provider import Target
from streamweir.settings.catalog import ModelRules
from streamweir.stream.wire import JsonObject


@dataclass(slots=True)
class Inspection:
    """The properties of a client's body that do not depend on the target."""

    # The body has a defect that only translation repairs. If that fails, it is still forwarded.
    prefers_translation: bool = False
    # The body is invalid, and translation raises the error that explains why.
    requires_translation: bool = False
    # Whether `PassthroughRules.repair_history` has signatures to check or defects to repair.
    needs_history_repair: bool = False
    has_media: bool = False


@dataclass(slots=True)
class OutboundRequest:
    """`body` is a shallow copy. Its values belong to the client's body and must not be mutated."""

    body: JsonObject
    headers: dict[str, str]
    target: Target
    model_rules: ModelRules
    signature_origins: SignatureOrigins
    # Whether the key may use the provider account's state.
    has_state_grant: bool
    # Whether `target` is the request's first provider of this API, the default signature issuer.
    is_preferred_provider: bool
    without_thinking: bool = False
    # Whether an earlier repair removed only the betas that the provider's error named.
    has_dropped_betas: bool = False
    warnings: list[str] = field(default_factory=list)

    def add_warning(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def drop_field(self, name: str, reason: str) -> None:
        """`reason` continues a sentence whose subject is the model."""
        del self.body[name]
        self.add_warning(f"`{name[:64]}` was dropped: {self.target} {reason}.")

    def resolve_signature(self, token: object) -> str | None:
        """Returns the provider's own signature in `token`, or None if it is invalid at `target`."""
        if not (token and isinstance(token, str)) or self.without_thinking:
            return None
        if is_signature_envelope(token):
            envelope = decode_signature_envelope(token)
            is_own = envelope and envelope.origin == SignatureOrigin.from_target(self.target)
            return envelope.signature if envelope and is_own else None
        if provider_names := self.signature_origins.find_providers(token):
            return token if self.target.provider.name in provider_names else None
        return token if self.is_preferred_provider else None
