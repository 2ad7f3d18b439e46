"""The operations on keys that the admin routes and the `keys` commands share."""

import asyncio
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from operator import itemgetter
from typing import Any, Final

import msgspec
from msgspec.structs import replace
from pydantic.alias_generators import to_camel

from streamweir.common.errors import GatewayError
from streamweir.gateway.keys import find_unknown_grant, get_configured_keys
from streamweir.settings import Settings
from streamweir.settings.accounting import (
    KEY_NAME_HINT,
    KEY_NAME_PATTERN,
    Key,
    generate_key,
    hash_key,
)
from streamweir.storage.keys.records import KeyRecord
from streamweir.storage.keys.store import KeyStore, encode_settings
from streamweir.stream.admin import KeyQuery, KeySecret, KeySettings, NewKey
from streamweir.stream.wire import JsonObject

_WIRE_NAMES: Final = {name: to_camel(name) for name in Key.model_fields}
# 9999-01-01. A later time can overflow `datetime` when it is converted to UTC.
_MAX_EXPIRY_TIME: Final = 253_370_764_800


class KeyAdministration:
    """A key is described by a `KeyInfo` in wire form: models would triple the time of a list."""

    def __init__(self, store: KeyStore, settings: Settings) -> None:
        self.store = store
        self._settings = settings
        self._configured_keys = get_configured_keys(settings)

    async def list_keys(self, query: KeyQuery) -> tuple[list[JsonObject], int]:
        """Returns one page, and the number of keys that match `query.search`."""
        return await asyncio.to_thread(self._build_page, await self.store.list_records(), query)

    async def describe_key(self, name: str) -> JsonObject:
        if name in self._configured_keys:
            return self._describe_entry(name, None)
        for record in await self.store.list_records(name):
            return self._describe_entry(name, record)
        raise self._build_missing_key_error(name)

    async def create_key(self, body: NewKey) -> KeySecret:
        # A URL's path cannot address the names "." and "..".
        if not KEY_NAME_PATTERN.fullmatch(body.name) or body.name in (".", ".."):
            raise GatewayError("invalid_request", f"`name` is invalid: {KEY_NAME_HINT}.")
        if body.name in self._configured_keys:
            message = f"The configuration already has a key named `{body.name}`."
            raise GatewayError("conflict", message)
        settings, expires_at = self._check_settings(body)
        key = generate_key()
        await self.store.create(body.name, hash_key(key.encode()), settings, expires_at)
        return KeySecret(name=body.name, key=key)

    async def update_key(self, name: str, body: KeySettings) -> JsonObject:
        settings, expires_at = self._check_settings(body)

        def apply_body(record: KeyRecord) -> KeyRecord:
            if "expires_at" in body.model_fields_set:
                record = replace(record, expires_at=expires_at)
            return replace(record, settings=encode_settings(record.decode_settings() | settings))

        if name in self._configured_keys or not (
            record := await self.store.update(name, apply_body)
        ):
            raise self._build_missing_key_error(name)
        return self._describe_entry(name, record)

    async def rotate_key(self, name: str) -> KeySecret:
        key = generate_key()

        def replace_hash(record: KeyRecord) -> KeyRecord:
            if record.has_expired(time.time()):
                message = f"The key `{name}` has expired. Change its `expiresAt` first."
                raise GatewayError("conflict", message)
            return replace(record, sha256=hash_key(key.encode()))

        if name in self._configured_keys or not await self.store.update(name, replace_hash):
            raise self._build_missing_key_error(name)
        return KeySecret(name=name, key=key)

    async def revoke_key(self, name: str) -> None:
        if not await self.store.update(name, lambda old: replace(old, deleted_at=time.time())):
            raise self._build_missing_key_error(name)

    def _check_settings(self, body: KeySettings) -> tuple[dict[str, Any], float | None]:
        """Returns the fields of `Key` that `body` has, and its expiry as a Unix time."""
        if issue := find_unknown_grant(self._settings, body.models, body.mcp_servers):
            raise GatewayError("invalid_request", f"`{_WIRE_NAMES[issue[0]]}` {issue[1]}")
        expires_at = body.expires_at.timestamp() if body.expires_at else None
        if expires_at is not None and not time.time() < expires_at < _MAX_EXPIRY_TIME:
            message = "`expiresAt` must be in the future, and before the year 9999."
            raise GatewayError("invalid_request", message)
        names = [name for name in _WIRE_NAMES if name in body.model_fields_set]
        return {name: getattr(body, name) for name in names}, expires_at

    def _build_missing_key_error(self, name: str) -> GatewayError:
        if name in self._configured_keys:
            message = f"The key `{name}` is read-only here. Change it in the configuration."
            return GatewayError("conflict", message)
        # `name` is not quoted, because it may be a secret key passed by mistake.
        return GatewayError("not_found", "There is no key with this name.")

    def _build_page(
        self, records: list[KeyRecord], query: KeyQuery
    ) -> tuple[list[JsonObject], int]:
        entries: list[tuple[str, KeyRecord | None]] = [
            *((name, None) for name in self._configured_keys),
            *((record.name, record) for record in records),
        ]
        if search := (query.search or "").lower():
            entries = [entry for entry in entries if search in entry[0].lower()]
        page = [entry for entry in entries if entry[0] > (query.after or "")]
        page.sort(key=itemgetter(0))
        return [self._describe_entry(*entry) for entry in page[: query.limit]], len(entries)

    def _describe_entry(self, name: str, record: KeyRecord | None) -> JsonObject:
        if record is None:
            settings = self._configured_keys[name].model_dump(
                exclude={"sha256"}, exclude_unset=True, exclude_none=True
            )
            return {"name": name, "source": "config", "status": "active"} | _to_wire_names(settings)
        status = "expired" if record.has_expired(time.time()) else "active"
        description = {
            "name": name,
            "source": "database",
            "status": "shadowed" if name in self._configured_keys else status,
            "createdAt": datetime.fromtimestamp(int(record.created_at), UTC),
        }
        if record.expires_at is not None:
            description["expiresAt"] = datetime.fromtimestamp(record.expires_at, UTC)
        return description | _decode_wire_settings(record.settings)


# Cached, because short-lived keys usually share their settings.
@lru_cache(maxsize=64)
def _decode_wire_settings(text: str) -> JsonObject:
    return _to_wire_names(msgspec.json.decode(text))


def _to_wire_names(settings: Mapping[str, Any]) -> JsonObject:
    return {_WIRE_NAMES.get(name, name): value for name, value in settings.items()}
