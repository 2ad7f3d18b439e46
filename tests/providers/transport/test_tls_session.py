import random
import ssl
from contextlib import suppress

import pytest

from streamweir.providers.transport.tls import TlsSession
from tests.providers.transport.raw_server import HOST


class TlsServer:
    def __init__(self, context):
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.ssl = context.wrap_bio(self.incoming, self.outgoing, server_side=True)

    def encrypt(self, plaintext):
        self.ssl.write(plaintext)
        return self.outgoing.read()


@pytest.fixture(params=[ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])
def peers(request, certificate):
    """A session and a server, after a handshake that the session received byte by byte."""
    context = ssl.create_default_context(cafile=certificate[0])
    context.maximum_version = request.param
    session, server = TlsSession(context, HOST), TlsServer(certificate[1])
    server.incoming.write(session.receive(b"")[1])
    for _ in range(3):
        with suppress(ssl.SSLWantReadError):
            server.ssl.do_handshake()
        for byte in server.outgoing.read():
            server.incoming.write(session.receive(bytes([byte]))[1])
    assert session.is_established
    return session, server


@pytest.mark.parametrize("max_read_bytes", [7, 5000, 300_000])
def test_plaintext_is_independent_of_read_boundaries(peers, max_read_bytes):
    (session, server), generator = peers, random.Random(max_read_bytes)
    parts = [generator.randbytes(size) for size in (1, 100, 16_384, 16_385, 70_000, 3)]
    ciphertext, received, offset = b"".join(map(server.encrypt, parts)), [], 0

    while offset < len(ciphertext):
        end = offset + generator.randint(1, max_read_bytes)
        received.append(session.receive(ciphertext[offset:end])[0])
        offset = end

    assert b"".join(received) == b"".join(parts)
    assert not session.is_closed


def test_a_large_request_reaches_the_server(peers):
    (session, server), body = peers, random.Random(1).randbytes(100_000)

    server.incoming.write(b"".join(session.encrypt(b"head", b"", body)))

    received = b""
    while server.incoming.pending:
        received += server.ssl.read(2**20)
    assert received == b"head" + body


def test_close_notify_closes_the_session_after_the_preceding_data(peers):
    session, server = peers
    ciphertext = server.encrypt(b"last")
    with suppress(ssl.SSLWantReadError):
        server.ssl.unwrap()

    assert session.receive(ciphertext + server.outgoing.read())[0] == b"last"
    assert (session.is_closed, session.error) == (True, None)


def test_a_corrupt_record_is_an_error_after_the_preceding_data(peers):
    session, server = peers
    first, second = server.encrypt(b"first"), bytearray(server.encrypt(b"second"))
    second[-1] ^= 1

    assert session.receive(first + second)[0] == b"first"
    assert session.is_closed
    assert isinstance(session.error, ssl.SSLError)
