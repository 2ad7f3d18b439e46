"""How the requests of revoked and expired keys are answered, billed and logged."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.admin import (
    ADMIN_KEY,
    call_admin,
    create_key,
    fetch_echo_status,
    schedule_key_expiry,
)
from tests.support.key_helpers import HANGING_REPLY
from tests.support.upstream import HANG, Reply, wait_until


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    return start_module_gateway(STREAMWEIR_ADMIN_KEY=ADMIN_KEY)


@pytest.mark.parametrize(
    ("name", "path", "reply", "fields"),
    [
        ("partial", "/v1/complete", HANGING_REPLY, {"prompt": "Hi"}),
        ("pending", "/v1/complete", Reply(HANG), {"prompt": "Hi"}),
        ("embeddings", "/v1/embeddings", Reply(HANG), {"input": "Hi"}),
    ],
)
def test_revoked_request_gets_401_and_is_billed(gateway, upstream, name, path, reply, fields):
    api = "openai-chat" if name == "embeddings" else "anthropic-messages"
    headers, script = create_key(gateway, name), upstream.add_script(reply, api=api)
    body = {"model": script.model, **fields}
    with ThreadPoolExecutor() as executor:
        future = executor.submit(gateway.http.post, path, json=body, headers=headers)
        script.wait_for_request()
        call_admin(gateway, "DELETE", f"/keys/{name}").raise_for_status()
        response = future.result()

    assert response.status_code == 401
    assert "provider" not in response.json()["error"]
    reports = call_admin(gateway, "GET", "/providers").json()["data"]
    assert {report["failureCount"] for report in reports} == {0}
    assert call_admin(gateway, "GET", f"/usage?key={name}").json()["total"]["input"] > 0


def test_refusals_of_a_known_key_are_logged_under_its_name(gateway):
    headers = create_key(gateway, "tab")
    assert gateway.http.get("/admin/keys", headers=headers).status_code == 403
    schedule_key_expiry(gateway, "tab")
    wait_until(lambda: fetch_echo_status(gateway, headers) == 401)

    entries = call_admin(gateway, "GET", "/requests?key=tab&outcome=refused").json()["data"]
    assert [entry["status"] for entry in entries] == [401, 403]
