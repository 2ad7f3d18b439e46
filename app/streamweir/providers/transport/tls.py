"""The TLS state of one connection, without I/O.

The event loop's own TLS transport keeps a 256 KB buffer for each connection, and a second one as
large as the largest request. This class passes data through in slices, so its buffers stay small.
"""

import ssl
from typing import Final

# The most plaintext that one TLS record holds.
_RECORD_BYTES: Final = 16 * 1024


class TlsSession:
    __slots__ = ("_incoming", "_outgoing", "_ssl", "error", "is_closed", "is_established")

    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self.is_established = False
        # Set by the peer's `close_notify`, or together with `error`.
        self.is_closed = False
        self.error: ssl.SSLError | None = None

    def encrypt(self, *parts: bytes) -> list[bytes]:
        records = []
        for part in parts:
            for offset in range(0, len(part), _RECORD_BYTES):
                self._ssl.write(memoryview(part)[offset : offset + _RECORD_BYTES])
                records.append(self._outgoing.read())
        return records

    def receive(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns the plaintext that `data` completes, and the bytes to send to the peer.

        This also performs the handshake, which a first call with empty `data` starts.
        """
        incoming, records = self._incoming, []
        for offset in range(0, len(data) or 1, _RECORD_BYTES):
            incoming.write(data[offset : offset + _RECORD_BYTES])
            try:
                if not self.is_established:
                    self._ssl.do_handshake()
                    self.is_established = True
                while incoming.pending:
                    if not (record := self._ssl.read(_RECORD_BYTES)):
                        self.is_closed = True
                        break
                    records.append(record)
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                # The traceback would refer to `self`, and form a cycle.
                self.is_closed, self.error = True, error.with_traceback(None)
            if self.is_closed:
                break
        return b"".join(records), self._outgoing.read()
