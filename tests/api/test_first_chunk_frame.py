"""Only a GET that accepts `text/event-stream` starts with a frame that has no data."""

import pytest

from tests.support.server import build_request


@pytest.mark.parametrize(
    ("accept", "has_id_only_frame"),
    [
        ("text/event-stream", True),
        ("application/json, Text/Event-Stream;q=0.5", True),
        ("text/event-stream;q=0", False),
        ("*/*", False),
        ("", False),
    ],
)
def test_the_first_frame_depends_on_the_accept_header(gateway, accept, has_id_only_frame):
    request, headers = build_request("demo/echo", format="chunks"), {"accept": accept}
    url = gateway.http.post("/v1/streams", json=request).json()["url"]

    responses = [
        gateway.http.get("/v1/stream", params=request, headers=headers),
        gateway.http.get(url, headers=headers),
        gateway.http.post("/v1/stream", json=request, headers=headers),
    ]

    first_frames = [response.content.partition(b"\n\n")[0] for response in responses]
    assert [b"data: " not in frame for frame in first_frames] == [has_id_only_frame] * 2 + [False]
