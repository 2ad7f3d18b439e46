import threading

from tests.support.response_builders import TextSpec, build_frames
from tests.support.server import parse_frames
from tests.support.upstream import Reply

API = "anthropic-messages"
KEYS = {"alice": "sw-alice-0123456789abcdef", "bob": "sw-bob-0123456789abcdef"}
WORDS = [f"wörd {index}\n" for index in range(6)]
TEXT = "".join(WORDS)


def create_paused_script(upstream, words=WORDS):
    """Return a script that pauses after the first word, and the event that resumes it."""
    frames, resume_event = build_frames(API, TextSpec(*words)), threading.Event()
    return upstream.add_script(Reply(*frames[:3], resume_event, *frames[3:])), resume_event


def create_stream(server, script, headers=None, **fields):
    response = server.post(script.model, "/v1/streams", headers, coalesceMs=0, **fields)
    assert response.status_code == 202, response.text
    return response.json()


def request_stream(server, url, after=None):
    return server.http.get(url, headers={"last-event-id": after} if after else None)


def read_frames(server, url, after=None):
    response = request_stream(server, url, after)
    assert response.status_code == 200, response.text
    return parse_frames(response.content)


def fetch_stream_status(server, stream):
    return server.http.get(f"/v1/streams/{stream['id']}").json()


def extract_events(frames):
    return [event for _, event in frames]
