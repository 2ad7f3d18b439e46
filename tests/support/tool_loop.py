"""The provider's side of a two-step tool loop, for every provider API and any client."""

import json
import subprocess
from pathlib import Path

from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_frames
from tests.support.sdk_clients import collect_strings
from tests.support.server import build_clean_environment
from tests.support.services import report_missing_dependency, require_executable
from tests.support.upstream import DROP, Reply

NODE_CLIENTS_DIRECTORY = Path(__file__).parent.parent / "api" / "compat" / "ai_sdk"
# The client declares the tool `weather`, and answers a call with "Sunny in {city}.".
CITIES = ("Oslo", "Lima")
THINKING_TEXT = "Two cities."
SIGNATURE = "c2lnbmVkLXRoaW5raW5n"
FINAL_TEXT = "Both are sunny."
TRUNCATED_TEXT = "The answer is"


def add_tool_loop_script(upstream, api):
    """The first response has signed thinking and a call for each city, the second `FINAL_TEXT`."""
    calls = [
        ToolCallSpec("weather", '{"city": ', f'"{city}"}}', id=f"call_{city}") for city in CITIES
    ]
    thinking = ThinkingSpec("Two ", "cities.", signature=SIGNATURE)
    return upstream.add_script(
        Reply(*build_frames(api, thinking, *calls)),
        Reply(*build_frames(api, TextSpec("Both are ", "sunny."))),
        api=api,
    )


def add_truncated_script(upstream, api):
    """The connection closes after `TRUNCATED_TEXT`."""
    frames = build_frames(api, TextSpec(TRUNCATED_TEXT, " never sent."))
    last_index = next(i for i, frame in enumerate(frames) if TRUNCATED_TEXT.encode() in frame)
    return upstream.add_script(Reply(*frames[: last_index + 1], DROP), api=api)


def assert_tool_loop_requests(script):
    """The second request has each call's arguments and result, and the thinking's signature."""
    first_request, second_request = script.requests
    assert "weather" in collect_strings(first_request.body)
    text = json.dumps(second_request.body)
    for city in CITIES:
        assert text.count(f"Sunny in {city}.") == 1
        assert f'{city}"' in text or f'{city}\\"' in text
    assert SIGNATURE in collect_strings(second_request.body)


def require_node_modules():
    """Returns the path of `node`. Outside CI, a missing program or package skips the test."""
    node = require_executable("node")
    if not (NODE_CLIENTS_DIRECTORY / "node_modules").is_dir():
        report_missing_dependency("run `npm install` in tests/api/compat/ai_sdk")
    return node


def run_node_client(script_name, home, *arguments):
    """Runs a script of `NODE_CLIENTS_DIRECTORY`, and returns the JSON that it prints."""
    process = subprocess.run(
        [require_node_modules(), NODE_CLIENTS_DIRECTORY / script_name, *arguments],
        env=build_clean_environment(home),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)
