"""Maps a chat id to its latest stream, in the store of resumable streams.

A chat id is a `StreamKey` that each new request takes over. When a client has received a whole
stream, an empty marker stream takes over, so that every replica answers a reconnect with 204.
"""

from contextlib import suppress

import msgspec

from streamweir.common.errors import GatewayError
from streamweir.gateway.request_context import Caller, generate_id
from streamweir.gateway.resumable import LogProducer, ResumableStreams, StreamKey, compute_digest
from streamweir.storage.streams.event_log import StreamLog, StreamRecord
from streamweir.storage.streams.frame_log import ResponseTrailer, encode_entry
from streamweir.stream import StreamRequest


class ChatStreams:
    def __init__(self, streams: ResumableStreams, caller: Caller, user: str, chat_id: str) -> None:
        self._streams = streams
        self._caller = caller
        # Has no line feed, so it cannot collide with the input of an `Idempotency-Key`'s digest.
        self._key_digest = compute_digest(msgspec.json.encode((caller.owner, user, chat_id)))

    async def start(
        self, request: StreamRequest, fingerprint: str, head_entry: bytes, producer: LogProducer
    ) -> StreamLog:
        """Attaches to a running stream with this `fingerprint` and head, and cancels any other."""

        async def release_key(log: StreamLog) -> bool:
            if _is_running(log):
                if log.record.fingerprint == fingerprint and log.entries[:1] in ([], [head_entry]):
                    return False
                # If its replica is unreachable, `timeouts.resume_grace` ends the stream.
                with suppress(GatewayError):
                    await self._streams.cancel(log.record.id, self._caller, None)
            return True

        key = StreamKey(self._key_digest, fingerprint, release_key)
        return await self._streams.start_with_key(self._caller, request, key, producer)

    async def find_undelivered(self) -> StreamLog | None:
        log = await self._streams.find_by_key(self._key_digest)
        return None if log is None or _is_marker(log) else log

    async def cancel(self) -> None:
        log = await self._streams.find_by_key(self._key_digest)
        if log and _is_running(log):
            try:
                await self._streams.cancel(log.record.id, self._caller, None)
            except GatewayError as error:
                # The stream ended and was replaced after the lookup.
                if error.info.code != "not_found":
                    raise

    async def mark_delivered(self, log: StreamLog) -> None:
        """Has no effect if a newer stream holds the chat id."""
        record = StreamRecord(
            id=generate_id(),
            owner=log.record.owner,
            token=generate_id(),
            kind="frames",
            idempotency_key=self._key_digest,
            replaces=log.record.id,
        )
        # Without a marker the next reconnect replays the message, which replaces itself by its id.
        with suppress(GatewayError):
            marker = await self._streams.store.create(record)
            if marker.record.id == record.id:
                marker.append([encode_entry(ResponseTrailer())], last=True)


def _is_marker(log: StreamLog) -> bool:
    return log.record.protocol is None


def _is_running(log: StreamLog) -> bool:
    return not (log.is_finished or _is_marker(log))
