"""A back end that holds the API key and returns a stream URL.    python backend.py [PORT]

The browser reads the response directly from the gateway, so it occupies no thread here.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from streamweir.client import Client, StreamweirError

MODEL = "demo/echo"
PORT = int(sys.argv[1]) if len(sys.argv) > 1 else 8080
ORIGIN = f"http://127.0.0.1:{PORT}"
gateway = Client()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_body(200, "text/html", Path(__file__).with_suffix(".html").read_text("utf-8"))

    def do_POST(self) -> None:
        prompt = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        # Authenticate the user here: every request that passes is billed to your API key.
        if self.headers["origin"] != ORIGIN:
            return self.send_json(403, error=f"Open this page as {ORIGIN}.")
        try:
            return self.send_json(200, url=gateway.create_stream(MODEL, prompt).url)
        except StreamweirError as exception:
            return self.send_json(502, error=exception.error.message)

    def send_json(self, status: int, **body: str) -> None:
        self.send_body(status, "application/json", json.dumps(body))

    def send_body(self, status: int, content_type: str, body: str) -> None:
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())


print(f"Open {ORIGIN}")
ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
