"""A loopback TCP proxy that injects connection faults between a client and a test gateway."""

import select
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from socketserver import BaseRequestHandler, ThreadingTCPServer


@dataclass
class ConnectionFault:
    """Closes a connection after a count of response bytes, or after a specific byte string."""

    after: int | bytes
    # Keeps the client's socket open without sending more data.
    is_silent: bool = False

    def find_offset(self, response):
        if isinstance(self.after, int):
            return self.after if len(response) >= self.after else None
        return response.index(self.after) + len(self.after) if self.after in response else None


class FaultProxy(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port, faults):
        """Each connection consumes the next of `faults`. Later connections are not affected."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.faults = ("127.0.0.1", port), list(faults)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.request_bytes = bytearray()
        self.connection_count = self.response_byte_count = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseRequestHandler):
    def handle(self):
        self.server.connection_count += 1
        fault = self.server.faults.pop(0) if self.server.faults else None
        with suppress(OSError):
            with socket.create_connection(self.server.target) as gateway:
                self._forward_data(gateway, fault)
            while fault and fault.is_silent and self.request.recv(65536):
                pass

    def _forward_data(self, gateway, fault):
        response = b""
        while True:
            source = select.select([self.request, gateway], [], [])[0][0]
            if not (data := source.recv(65536)):
                return
            if source is self.request:
                self.server.request_bytes += data
                gateway.sendall(data)
                continue
            self.server.response_byte_count += len(data)
            if fault:
                forwarded_count, response = len(response), response + data
                if (offset := fault.find_offset(response)) is not None:
                    self.request.sendall(response[forwarded_count:offset])
                    return
            self.request.sendall(data)
