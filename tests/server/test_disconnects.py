"""The server cancels a stream when its client disconnects, however the request arrived."""

import pytest

from tests.support.raw_http import build_body, build_head, open_socket, read_response
from tests.support.upstream import HANG, Reply


# uvicorn pauses reading after a body of more than 64 KiB.
@pytest.mark.parametrize("body_bytes", [200, 100_000])
@pytest.mark.parametrize("is_reused", [False, True])
def test_a_disconnect_closes_the_provider_connection(gateway, upstream, body_bytes, is_reused):
    script = upstream.add_script(Reply(HANG))

    def build_request(model):
        return build_head(body_bytes, path="/v1/stream") + build_body(model, body_bytes)

    with open_socket(gateway) as connection:
        if is_reused:
            connection.sendall(build_request("demo/echo"))
            assert read_response(connection)[0] == 200
        connection.sendall(build_request(script.model))
        script.wait_for_request()

    # Before the first ping, whose write would also detect the disconnect.
    assert script.requests[0].disconnect_event.wait(10)
