"""The behaviour of the JavaScript client that requires a browser."""

import pytest

READ_STREAM_SCRIPT = """async ({ apiKey, transport, request }) => {
    // As in Safari, and on a plain-http origin.
    delete ReadableStream.prototype[Symbol.asyncIterator];
    delete Crypto.prototype.randomUUID;
    const { Client } = await import("/streamweir.js");
    const states = [], deltas = [];
    const onConnection = ({ state }) => states.push(state);
    const stream = new Client({ apiKey }).stream(request, { transport, onConnection });
    for await (const { delta } of stream) {
        if (delta && deltas.push(delta) === 1) stream.reconnect();
    }
    const expired = new Client().attach("/v1/stream?id=expired&token=expired", { transport });
    return [deltas.join(""), states, await expired.result().catch((error) => error.code)];
}"""


@pytest.mark.parametrize("transport", ["fetch", "eventsource"])
def test_transport_resumes_and_reports_error_code(
    open_playground, keyed_gateway, api_key, transport
):
    page, stream_requests = open_playground(keyed_gateway).page, []
    page.on(
        "request", lambda request: "/v1/stream?" in request.url and stream_requests.append(request)
    )
    request = {"model": "demo/echo", "prompt": " ".join(map(str, range(60)))}

    outcome = page.evaluate(
        READ_STREAM_SCRIPT, {"apiKey": api_key, "transport": transport, "request": request}
    )

    assert outcome == [request["prompt"], ["open", "lost", "open"], "not_found"]
    assert stream_requests[0].resource_type == transport
    assert not [
        stream_request.url for stream_request in stream_requests if api_key in stream_request.url
    ]


@pytest.mark.parametrize("transport", ["fetch", "eventsource"])
def test_empty_stream_from_draining_replica_is_retried(playground, transport):
    empty = {"content_type": "text/event-stream", "body": ": Draining.\n\n"}
    playground.page.route("**/v1/stream?*", lambda route: route.fulfill(**empty), times=2)
    request = {"model": "demo/echo", "prompt": " ".join(map(str, range(60)))}

    text, states, _ = playground.page.evaluate(
        READ_STREAM_SCRIPT, {"transport": transport, "request": request}
    )

    assert text == request["prompt"]
    assert states.count("lost") >= 2
