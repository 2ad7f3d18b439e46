"""Exchanges each replica's use of a key's limits through Valkey."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

import msgspec
import redis

from streamweir.accounting.usage_totals import RATE_WINDOW_SECONDS, SECONDS_PER_DAY, QuotaClaim
from streamweir.common.errors import report_internal_error
from streamweir.settings import Settings
from streamweir.storage.streams.valkey.connection import (
    TIMEOUT_SECONDS,
    VALKEY_ERRORS,
    create_dedicated_connection,
)

# The streams and reservations of a replica that has published nothing for this long are released.
_LEASE_SECONDS: Final = 10
# A claim's spending counts for the whole day, even if other replicas cannot read the ledger.
_CLAIM_TTL_SECONDS: Final = SECONDS_PER_DAY

# Stores one claim and returns the others, each with its age by the Valkey server's clock.
_EXCHANGE_SCRIPT: Final = f"""
local now, ttl, others = tonumber(redis.call('TIME')[1]), {_CLAIM_TTL_SECONDS}, {{}}
redis.call('HSET', KEYS[1], ARGV[1], now .. ' ' .. ARGV[2])
redis.call('EXPIRE', KEYS[1], ttl)
local fields = redis.call('HGETALL', KEYS[1])
for i = 1, #fields, 2 do
  local published_at, claim = string.match(fields[i + 1], '(%d+) (.*)')
  if now - published_at > ttl then
    redis.call('HDEL', KEYS[1], fields[i])
  elseif fields[i] ~= ARGV[1] then
    others[#others + 1] = '["' .. fields[i] .. '",' .. (now - published_at) .. ',' .. claim .. ']'
  end
end
return '[' .. table.concat(others, ',') .. ']'
""".encode()

_encode_claim: Final = msgspec.json.encode
_decode_claims: Final = msgspec.json.Decoder(list[tuple[str, int, QuotaClaim]]).decode


class ValkeyQuotaStore:
    """Uses a dedicated connection, since a pool checkout costs more than the rest of a check."""

    def __init__(self, settings: Settings, writer_id: str) -> None:
        self._connection = create_dedicated_connection(settings)
        self._writer_id = writer_id

    async def exchange_claims(
        self, own_claims: Mapping[str, QuotaClaim]
    ) -> dict[str, dict[str, QuotaClaim]]:
        """For each key, the other replicas' claims by writer. One exchange at a time.

        The keys that Valkey returned no valid reply for are omitted.
        """
        peer_claims: dict[str, dict[str, QuotaClaim]] = {}
        with suppress(*VALKEY_ERRORS):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                if self._connection.is_connected:
                    # An idle connection may have been closed. Resending a claim is idempotent.
                    with suppress(redis.ConnectionError):
                        peer_claims = await self._send_claims(own_claims)
                if not self._connection.is_connected:
                    peer_claims = await self._send_claims(own_claims)
        if len(peer_claims) < len(own_claims):
            # Reconnect, since after a failover the host name resolves to another server.
            await self.close()
        return peer_claims

    async def close(self) -> None:
        with suppress(*VALKEY_ERRORS):
            await self._connection.disconnect(nowait=True)

    async def _send_claims(
        self, own_claims: Mapping[str, QuotaClaim]
    ) -> dict[str, dict[str, QuotaClaim]]:
        connection, peer_claims = self._connection, {}
        commands = [
            (
                b"EVAL",
                _EXCHANGE_SCRIPT,
                b"1",
                f"streamweir:claims:{name}",
                self._writer_id,
                _encode_claim(claim),
            )
            for name, claim in own_claims.items()
        ]
        await connection.send_packed_command(connection.pack_commands(commands))
        for name in own_claims:
            try:
                claims = _decode_claims(await connection.read_response())
                peer_claims[name] = {
                    writer: _expire_claim(claim, age_seconds)
                    for writer, age_seconds, claim in claims
                }
            except redis.ResponseError:
                pass
            except msgspec.DecodeError as error:
                report_internal_error(error)
        return peer_claims


def _expire_claim(claim: QuotaClaim, age_seconds: int) -> QuotaClaim:
    if age_seconds <= _LEASE_SECONDS:
        return claim
    requests = claim.requests if age_seconds <= RATE_WINDOW_SECONDS else 0
    return claim._replace(streams=0, reserved=0, requests=requests)
