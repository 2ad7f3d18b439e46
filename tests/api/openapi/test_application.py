"""The document, the docs page and parameter errors in an application that mounts the gateway."""

import re
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from streamweir.api import create_app
from streamweir.runtime import open_runtime
from streamweir.settings import Configuration, Settings


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    database_url = f"sqlite:///{tmp_path_factory.mktemp('mounted')}/gateway.db"
    settings = Settings(database_url=database_url, allow_anonymous=True)

    async def echo_count(count: int):
        return count

    @asynccontextmanager
    async def mount_gateway(parent):
        async with open_runtime(Configuration(settings)) as runtime:
            app = create_app(runtime)
            app.add_api_route("/v1/example", echo_count)
            parent.mount("/llm", app)
            yield

    with TestClient(FastAPI(lifespan=mount_gateway), "http://127.0.0.1") as client:
        yield client


def test_docs_page_and_document_keep_the_mount_prefix(client):
    page = client.get("/llm/docs")
    links = re.findall(r'(?:src|href)="(?!data:)(.+?)"', page.text)
    assets = [client.get(page.url.join(link)) for link in links]
    [document_link] = re.findall(r'url: "(.+?)"', assets[-1].text)
    document = client.get(page.url.join(document_link)).json()

    assert [asset.status_code for asset in assets] == [200, 200, 200]
    assert document["servers"] == [{"url": "/llm"}]
    assert "/v1/models" in document["paths"]
    assert client.get("/llm/v1/models").status_code == 200


def test_fastapi_validation_error_is_a_400(client):
    response = client.get("/llm/v1/example?count=many")

    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request")
    assert response.json()["error"]["message"].startswith("`count` is invalid")
