"""A key's `allow_provider_state`: the grant to use what is stored in a provider's account."""

from streamweir.common.errors import GatewayError
from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.providers.provider import PreparedRequest


def has_state_grant(snapshot: ConfigSnapshot, key_name: str) -> bool:
    key = snapshot.keys.by_name.get(key_name)
    return key.allow_provider_state if key else not snapshot.keys.requires_key


def build_grant_error(part: str) -> GatewayError:
    return GatewayError(
        "permission",
        f"This key may not send {part}, which uses the provider account's state or a more "
        "expensive tier. The operator can set `allow_provider_state = true` for the key.",
    )


def check_account_files(snapshot: ConfigSnapshot, key_name: str, prepared: PreparedRequest) -> None:
    """Raises a `permission` error if `prepared` names a stored file without the grant."""
    if prepared.has_account_files and not has_state_grant(snapshot, key_name):
        raise build_grant_error("the URL of a file that is stored at the provider")
