"""The end user of a live stream whose request body names none."""

from tests.support.admin import ADMIN_KEY, call_admin
from tests.support.key_helpers import HANGING_REPLY
from tests.support.session_client import SessionClient


def test_live_stream_has_the_user_of_its_session_or_query(start_gateway, upstream):
    gateway = start_gateway(STREAMWEIR_ADMIN_KEY=ADMIN_KEY)
    script, long_user = upstream.add_script(HANGING_REPLY), "u" * 256
    query = {"model": script.model, "prompt": "Hi", "user": long_user}
    with (
        SessionClient.create(gateway, script.model, user="ann").open_run(),
        gateway.http.stream("GET", "/v1/stream", params=query),
    ):
        script.wait_for_request(2)
        streams = call_admin(gateway, "GET", "/streams").json()["data"]

    users = {stream["kind"]: stream.get("user") for stream in streams}
    assert users == {"run": "ann", "response": long_user}
