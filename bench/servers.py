"""The servers that are compared: variants of the gateway, and its peers."""

import shutil
import ssl
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from bench.harness import LOAD_CORE, ServerProcess, find_free_port, run_server
from bench.load import LoadTarget
from bench.workloads import WORKLOADS, Json


@dataclass(frozen=True)
class Variant:
    """A gateway configuration and a request format. `config` is TOML before the provider table."""

    api: str = "anthropic-messages"
    path: str = "/v1/stream"
    protocol: str = "native"
    fields: Json = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    config: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    # The upstream's certificate, if it uses TLS.
    pem: Path | None = None


VARIANTS = {
    "default": Variant(),
    "coalesceMs=0": Variant(fields={"coalesceMs": 0}),
    "/v1/chat/completions": Variant(path="/v1/chat/completions", protocol="openai"),
    "/v1/messages": Variant(path="/v1/messages", protocol="anthropic"),
    "chunks": Variant(fields={"format": "chunks"}),
    "partialArguments": Variant(fields={"partialArguments": True}),
    "openai-responses": Variant(api="openai-responses"),
    "openai-chat": Variant(api="openai-chat"),
    "google-generative-ai": Variant(api="google-generative-ai"),
    "google-interactions": Variant(api="google-interactions"),
    "bedrock-converse": Variant(api="bedrock-converse"),
}

FAKE_KEY_VARIABLES = {"UPSTREAM_KEY": "not-a-real-key"}
PROJECT_PATH = {"PYTHONPATH": str(Path(__file__).resolve().parent.parent)}
PROVIDER_TOML_TEMPLATE = """
[providers.bench]
api = "{api}"
base_url = "{url}"
api_key_env = "UPSTREAM_KEY"
"""
NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr crit;
events {{ worker_connections 16384; }}
http {{
  access_log off; keepalive_requests 1000000; client_max_body_size 32m; client_body_buffer_size 1m;
  client_body_temp_path tmp; proxy_temp_path tmp;
  fastcgi_temp_path tmp; scgi_temp_path tmp; uwsgi_temp_path tmp;
  upstream provider {{ server 127.0.0.1:{upstream}; keepalive 1024; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{
      proxy_pass http://provider; proxy_http_version 1.1;
      proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""
# The Python package contains the whole Rust gateway; Python only starts it.
TENSORZERO_MAIN = """
import signal, tensorzero
gateway = tensorzero._start_http_gateway(
    config_file="config.toml", clickhouse_url=None, postgres_url=None, valkey_url=None,
    async_setup=False,
)
signal.pause()
"""
TENSORZERO_GATEWAY = """
[gateway]
disable_pseudonymous_usage_analytics = true
observability.enabled = false
"""
TENSORZERO_MODEL = """
[models.{model}]
routing = ["bench"]
[models.{model}.providers.bench]
type = "anthropic"
model_name = "{model}"
api_base = "http://127.0.0.1:{upstream}/v1/"
api_key_location = "env::UPSTREAM_KEY"
"""
SWITCHYARD_MAIN = """
import signal, sys, switchyard_rust.server
server = switchyard_rust.server.Server("config.toml", int(sys.argv[1]))
signal.pause()
"""
SWITCHYARD_CLIENT = """
schema_version = 1
[llm_clients.bench]
format = "anthropic_messages"
base_url = "http://127.0.0.1:{upstream}"
api_key_env = "UPSTREAM_KEY"
max_retries = 0
"""
SWITCHYARD_MODEL = """
[targets.{model}]
id = "{model}"
llm_client = "bench"
[routes.{model}]
id = "bench/{model}"
type = "passthrough"
target = "{model}"
"""
# The peers need each model in their configuration.
UPSTREAM_MODELS = sorted(
    {
        run.upstream_model
        for workload in WORKLOADS.values()
        for run in (workload, workload.build_warm_up())
    }
)


def run_upstream(pem: Path | None = None) -> AbstractContextManager[ServerProcess]:
    command = [
        sys.executable,
        "-m",
        "bench.upstream",
        str(find_free_port()),
        *[str(pem)] * bool(pem),
    ]
    tls = ssl.create_default_context(cafile=pem) if pem else None
    return run_server(command, env=PROJECT_PATH, core=LOAD_CORE, tls=tls)


def run_gateway(
    program: Path, variant: Variant, upstream: int
) -> AbstractContextManager[LoadTarget]:
    return run_gateway_command([str(program.absolute())], variant, upstream)


@contextmanager
def run_gateway_command(
    program: list[str], variant: Variant, upstream: int
) -> Iterator[LoadTarget]:
    path = "/v1" if variant.api.startswith("openai") else ""
    url = f"{'https' if variant.pem else 'http'}://127.0.0.1:{upstream}{path}"
    config = variant.config + PROVIDER_TOML_TEMPLATE.format(api=variant.api, url=url)
    env = (
        FAKE_KEY_VARIABLES
        | PROJECT_PATH
        | dict(variant.variables)
        | ({"SSL_CERT_FILE": str(variant.pem)} if variant.pem else {})
    )
    command = [*program, "serve", f"--port={find_free_port()}", "--config=config.toml"]
    with run_server(command, files={"config.toml": config}, env=env) as server:
        yield LoadTarget(
            server, variant.path, variant.protocol, "bench/", variant.fields, variant.headers
        )


@contextmanager
def run_tensorzero(upstream: int) -> Iterator[LoadTarget]:
    """Reads Anthropic events and writes chat chunks."""
    config = TENSORZERO_GATEWAY + "".join(
        TENSORZERO_MODEL.format(model=model, upstream=upstream) for model in UPSTREAM_MODELS
    )
    env = FAKE_KEY_VARIABLES | {
        "RUST_LOG": "off",
        "TOKIO_WORKER_THREADS": "1",
        "TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS": "1",
    }
    command = [sys.executable, "-c", TENSORZERO_MAIN]
    with run_server(command, files={"config.toml": config}, env=env) as server:
        yield LoadTarget(
            server, "/openai/v1/chat/completions", "openai", "tensorzero::model_name::"
        )


@contextmanager
def run_switchyard(upstream: int) -> Iterator[LoadTarget]:
    """Reads Anthropic events and writes chat chunks."""
    config = SWITCHYARD_CLIENT.format(upstream=upstream) + "".join(
        SWITCHYARD_MODEL.format(model=model) for model in UPSTREAM_MODELS
    )
    env = FAKE_KEY_VARIABLES | {
        "RUST_LOG": "off",
        "TOKIO_WORKER_THREADS": "1",
        "OTEL_SDK_DISABLED": "true",
    }
    command = [sys.executable, "-c", SWITCHYARD_MAIN, str(find_free_port())]
    with run_server(command, files={"config.toml": config}, env=env) as server:
        yield LoadTarget(server, "/v1/chat/completions", "openai", "bench/")


@contextmanager
def run_nginx(upstream: int) -> Iterator[LoadTarget]:
    """Only copies bytes, so its cost is the lower bound."""
    config = NGINX_CONFIG.format(port=find_free_port(), upstream=upstream)
    command = [str(shutil.which("nginx")), "-e", "stderr", "-p", ".", "-c", "nginx.conf"]
    with run_server(command, files={"nginx.conf": config}) as server:
        yield LoadTarget(server, "/v1/messages", "anthropic")


RUST_GATEWAYS = {"switchyard": run_switchyard, "tensorzero": run_tensorzero}
PEERS = RUST_GATEWAYS | ({"nginx": run_nginx} if shutil.which("nginx") else {})
