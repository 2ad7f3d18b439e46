"""The playground of a gateway that is mounted under a path prefix."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.host_application import serve_host_application

ATTACH_SCRIPT = """async () => {
    const { Client } = await import("./streamweir.js");
    const body = JSON.stringify({ model: "demo/echo", prompt: "Hi." });
    const { url } = await (await fetch("v1/streams", { method: "POST", body })).json();
    const streams = [url, location.origin + url].map((target) => new Client().attach(target));
    return Promise.all(streams.map(async (stream) => (await stream.result()).stopReason));
}"""


@pytest.fixture(scope="module")
def mounted_gateway(tmp_path_factory):
    # The client strips a `/v1` suffix from its URL, but must keep the one in this prefix.
    with serve_host_application(tmp_path_factory.mktemp("host"), "/api/v1") as origin:
        yield SimpleNamespace(url=f"{origin}/api/v1")


@pytest.mark.parametrize("mode", ["Stream", "Session"])
def test_playground_streams_and_reloads_under_prefix(open_playground, mounted_gateway, mode):
    playground = open_playground(mounted_gateway)
    expect(playground.page.locator("#models option[value='demo/tools']")).to_be_attached()
    playground.select_radio(mode)
    playground.send_prompt("Hello")
    playground.wait_for_responses(1)
    playground.select_radio("curl")
    expect(playground.page.get_by_text(f"{mounted_gateway.url}/v1/s")).to_be_visible()

    playground.page.reload()

    expect(playground.text_blocks).to_have_text("Hello")
    storage_keys = playground.page.evaluate("Object.keys(sessionStorage)")
    assert {key.split(":")[1] for key in storage_keys} == {"/api/v1/"}


def test_client_attaches_to_relative_and_absolute_stream_urls(open_playground, mounted_gateway):
    assert open_playground(mounted_gateway).page.evaluate(ATTACH_SCRIPT) == ["stop", "stop"]
