import datetime
import ipaddress
import json
import os
import ssl
from contextlib import ExitStack

import pytest
from anyio.from_thread import start_blocking_portal
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from streamweir import open_runtime
from streamweir.providers.transport.http_common import load_tls_context
from tests.providers.transport.raw_server import HOST, build_raw_provider_toml, describe_outcome
from tests.support.isolated_config import build_isolated_config


class RuntimeThread:
    """Gives synchronous tests access to a runtime, whose event loop runs in another thread."""

    def __init__(self, portal, runtime):
        self.portal, self.runtime = portal, runtime

    def fetch_events(self, prompt="Hello.", **fields):
        async def collect_events():
            async with self.runtime.stream("raw/any", prompt, **fields) as stream:
                return [json.loads(event.to_json()) async for event in stream]

        return self.portal.call(collect_events)

    def fetch_outcome(self, **fields):
        return describe_outcome(self.fetch_events(**fields))

    def fetch_error(self):
        return self.fetch_events()[-1]["error"]


@pytest.fixture(autouse=True)
def clear_network_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name == "SSL_CERT_FILE":
            monkeypatch.delenv(name)


@pytest.fixture
def start_runtime(tmp_path, monkeypatch):
    """Starts a runtime with the provider `raw` at `url`, and `variables` in the environment."""

    def start(url, toml="", *, max_attempts=1, http=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        load_tls_context.cache_clear()
        config = build_isolated_config(tmp_path, build_raw_provider_toml(url, max_attempts) + toml)
        context = portal.wrap_async_context_manager(open_runtime(config, http=http))
        return RuntimeThread(portal, stack.enter_context(context))

    with (
        start_blocking_portal(backend_options={"use_uvloop": True}) as portal,
        ExitStack() as stack,
    ):
        yield start
    load_tls_context.cache_clear()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, path = serialization.Encoding.PEM, tmp_path_factory.mktemp("tls") / "both.pem"
    private_key = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(signed.public_bytes(pem) + private_key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return str(path), context
