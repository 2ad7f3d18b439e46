import hashlib
from functools import cache
from typing import NamedTuple

import pytest
from redis import Redis as Client

from tests.support.resumable_streams import KEYS
from tests.support.server import GatewayProcess
from tests.support.services import RedisServer

KEYS_TOML = "".join(
    f'[keys.{name}]\nsha256 = "{hashlib.sha256(key.encode()).hexdigest()}"\n'
    for name, key in KEYS.items()
)


class ReplicaPair(NamedTuple):
    """`owner` starts a test's streams, and `other` reads and cancels them."""

    owner: GatewayProcess
    other: GatewayProcess


@pytest.fixture(scope="module")
def module_redis():
    server = RedisServer()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def get_module_replica(module_redis, start_module_gateway):
    """Starts one gateway on `module_redis` for each name and config, and reuses it."""
    servers = {}

    def get_module_replica(name, config=""):
        if (name, config) not in servers:
            server = start_module_gateway(config, STREAMWEIR_VALKEY_URL=module_redis.url)
            servers[name, config] = server
        return servers[name, config]

    yield get_module_replica
    # Before Redis stops, because a gateway waits for it during shutdown.
    for server in servers.values():
        server.stop(timeout=5)


@pytest.fixture(scope="module", params=["memory", "valkey", "replicas"])
def start_replica_pair(request, start_module_gateway):
    """Runs a test in memory, on one replica with Valkey, and across two replicas."""

    @cache
    def start_replica_pair(config=""):
        config = f"{config}\n{KEYS_TOML}"
        if request.param == "memory":
            owner = other = start_module_gateway(config)
        else:
            get_replica = request.getfixturevalue("get_module_replica")
            owner = get_replica("owner", config)
            other = get_replica("other", config) if request.param == "replicas" else owner
        for server in (owner, other):
            server.http.headers["x-api-key"] = KEYS["alice"]
        return ReplicaPair(owner, other)

    return start_replica_pair


@pytest.fixture
def replica_pair(start_replica_pair):
    return start_replica_pair()


@pytest.fixture
def shared_replicas(get_module_replica):
    """For tests that leave both replicas and Redis running."""
    return ReplicaPair(get_module_replica("owner"), get_module_replica("other"))


@pytest.fixture
def start_replica(module_redis, start_gateway):
    """Starts a gateway on `module_redis` that lasts for one test."""

    def start_replica(config="", *arguments):
        return start_gateway(config, *arguments, STREAMWEIR_VALKEY_URL=module_redis.url)

    return start_replica


@pytest.fixture
def valkey_client(module_redis):
    with Client.from_url(module_redis.url, protocol=2) as client:
        client.config_resetstat()
        yield client
