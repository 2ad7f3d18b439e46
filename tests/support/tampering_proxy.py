"""A TCP proxy on loopback. Exiting its context closes all of its connections."""

import select
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer


class TamperingProxy(ThreadingTCPServer):
    def __init__(self, target_port, tamper=lambda: lambda data: (data, False)):
        """`tamper()` returns one connection's filter: received bytes to (bytes to send, close)."""
        super().__init__(("127.0.0.1", 0), _RelayHandler)
        self.port = self.server_address[1]
        self.target_port, self.tamper = target_port, tamper
        self.is_closed = False
        # While this is clear, a connection that its filter closes stays open and silent.
        self.may_disconnect = threading.Event()
        self.may_disconnect.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.is_closed = True
        self.may_disconnect.set()
        self.shutdown()
        self.server_close()


class _RelayHandler(BaseRequestHandler):
    def handle(self):
        client, tamper, should_close = self.request, self.server.tamper(), False
        address = ("127.0.0.1", self.server.target_port)
        with suppress(OSError), socket.create_connection(address) as target:
            while not (should_close or self.server.is_closed):
                for source in select.select([client, target], [], [], 0.02)[0]:
                    if not (data := source.recv(65536)):
                        return
                    if source is target:
                        data, should_close = tamper(data)
                    (client if source is target else target).sendall(data)
            self.server.may_disconnect.wait()
