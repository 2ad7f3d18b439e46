"""Runs the examples in docs/reference/in-process.md."""

import os

import httpx2
import pytest
from starlette.testclient import TestClient

from streamweir.client import Client
from tests.support.host_application import APPLICATION_CODE, EXAMPLES, serve_host_application
from tests.support.server import build_clean_environment, find_free_port, parse_events

SCRIPTS = [(example.code, example.output) for example in EXAMPLES if example.output]


@pytest.mark.parametrize(("code", "output"), SCRIPTS, ids=["stream", "http client"])
def test_example_prints_documented_output(code, output, tmp_path, monkeypatch, capsys):
    unused_url = f"http://127.0.0.1:{find_free_port()}/v1"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        os, "environ", build_clean_environment(tmp_path, OLLAMA_BASE_URL=unused_url)
    )

    exec(code, {"__name__": "example"})

    assert capsys.readouterr().out == output


def test_application_streams_in_process_and_under_prefix(tmp_path):
    with (
        serve_host_application(tmp_path, "/llm") as origin,
        httpx2.Client(base_url=origin, trust_env=False, timeout=30) as http,
        Client(f"{origin}/llm", api_key="") as client,
    ):
        assert http.get("/greeting").json() == "Hello."
        created = client.create_stream("demo/echo", "Hi.")
        assert created.url.startswith(f"{origin}/llm/v1/stream?")
        assert parse_events(http.get(created.url).content)[-1]["type"] == "done"


def test_application_serves_the_mount_in_each_lifespan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", build_clean_environment(tmp_path))
    namespace = {"__name__": "example"}
    exec(APPLICATION_CODE, namespace)
    app, body = namespace["app"], {"model": "demo/echo", "prompt": "Hi."}

    for _ in range(2):
        with TestClient(app, base_url="http://localhost", client=("127.0.0.1", 50000)) as client:
            assert client.post("/llm/v1/complete", json=body).status_code == 200
