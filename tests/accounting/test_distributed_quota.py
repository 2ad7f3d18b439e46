"""The claims of all keys share one connection to Valkey."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import Redis as Client

from tests.support.key_helpers import (
    COMPLETE_BODY,
    PRICES_TOML,
    build_auth_headers,
    build_key_toml,
    get_status_and_error_code,
    send_concurrent_requests,
)
from tests.support.upstream import wait_until

STREAM_LIMITS = {f"key{limit}": limit for limit in range(1, 9)}
CONFIG = PRICES_TOML + "".join(
    build_key_toml(name, concurrent_streams=STREAM_LIMITS[name]) for name in STREAM_LIMITS
)


def fetch_status(gateway, name):
    return gateway.post("demo/echo", headers=build_auth_headers(name), maxTokens=1).status_code


def test_concurrent_keys_each_keep_their_own_limit(start_gateway, redis, upstream):
    gateways = [start_gateway(CONFIG, STREAMWEIR_VALKEY_URL=redis.url) for _ in range(2)]

    with ThreadPoolExecutor(len(STREAM_LIMITS)) as pool:
        status_counts = pool.map(
            lambda name: send_concurrent_requests(gateways, upstream, name, size=20), STREAM_LIMITS
        )

    for limit, statuses in zip(STREAM_LIMITS.values(), status_counts, strict=True):
        assert 0 < statuses[200] <= limit
        assert statuses[200] + statuses[429] == 20


def test_a_closed_idle_connection_fails_no_request(start_gateway, redis):
    gateway = start_gateway(CONFIG, STREAMWEIR_VALKEY_URL=redis.url)
    with Client.from_url(redis.url, protocol=2) as client:
        for _ in range(3):
            assert fetch_status(gateway, "key2") == 200
            assert client.client_kill_filter(_type="normal")


@pytest.mark.parametrize("command", [("SET", "not a hash"), ("HSET", "other", "9999999999 [1]")])
def test_a_malformed_claim_does_not_affect_other_keys(start_gateway, redis, command):
    gateway = start_gateway(CONFIG, STREAMWEIR_VALKEY_URL=redis.url)
    with Client.from_url(redis.url, protocol=2) as client:
        client.execute_command(command[0], "streamweir:claims:key7", *command[1:])

    with ThreadPoolExecutor(4) as pool:
        statuses = list(pool.map(lambda name: fetch_status(gateway, name), ["key7", "key8"] * 20))

    assert statuses == [503, 200] * 20


def test_limited_keys_are_rejected_while_valkey_is_unresponsive(start_gateway, redis, upstream):
    gateway = start_gateway(CONFIG, STREAMWEIR_VALKEY_URL=redis.url)
    script = upstream.add_script(COMPLETE_BODY)
    assert fetch_status(gateway, "key1") == 200

    redis.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(len(STREAM_LIMITS)) as pool:
        rejections = list(
            pool.map(
                lambda name: gateway.post(script.model, headers=build_auth_headers(name)),
                STREAM_LIMITS,
            )
        )
    redis.process.send_signal(signal.SIGCONT)

    assert {get_status_and_error_code(response) for response in rejections} == {
        (503, "unavailable")
    }
    assert not script.requests
    wait_until(lambda: {fetch_status(gateway, name) for name in STREAM_LIMITS} == {200})
