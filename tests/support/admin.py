"""Requests to the admin routes."""

import time

from tests.support.upstream import wait_until

ADMIN_KEY = "admin-secret-0123456789"
ADMIN_HEADERS = {"authorization": f"Bearer {ADMIN_KEY}"}


def call_admin(gateway, method, path, **body):
    return gateway.http.request(method, f"/admin{path}", json=body or None, headers=ADMIN_HEADERS)


def get_key_headers(response):
    """The headers for the key in a response of `POST /admin/keys` or of a rotation."""
    return {"authorization": f"Bearer {response.raise_for_status().json()['key']}"}


def create_key(gateway, name, **settings):
    return get_key_headers(call_admin(gateway, "POST", "/keys", name=name, **settings))


def schedule_key_expiry(gateway, name):
    """The gateway rejects an `expiresAt` that has passed by the time it reads the request."""
    path = f"/keys/{name}"
    wait_until(lambda: call_admin(gateway, "PATCH", path, expiresAt=time.time() + 0.5).is_success)


def fetch_echo_status(gateway, headers=None):
    return gateway.post("demo/echo", "/v1/complete", headers, prompt="Hi").status_code
