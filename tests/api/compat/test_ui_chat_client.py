"""The UI message stream, as the AI SDK's own transport, reader and `Chat` class see it."""

import json
import threading

import pytest

from tests.support.response_builders import (
    TextSpec,
    build_frames,
    build_stream_body,
    encode_gemini_chunk,
    encode_named_frame,
)
from tests.support.sdk_clients import collect_strings
from tests.support.tool_loop import (
    CITIES,
    FINAL_TEXT,
    THINKING_TEXT,
    add_tool_loop_script,
    add_truncated_script,
    assert_tool_loop_requests,
    run_node_client,
)
from tests.support.upstream import ALL_APIS, Reply

ANTHROPIC, GEMINI = "anthropic-messages", "google-generative-ai"
IMAGE_DATA = "iVBORw0KGgo="
SEARCH_CALLS = [
    {"type": "server_tool_use", "id": f"srvtoolu_{n}", "name": "web_search", "input": {"query": n}}
    for n in "abc"
]
SEARCH_RESULTS = [
    {
        "type": "web_search_tool_result",
        "tool_use_id": f"srvtoolu_{n}",
        "content": [
            {
                "type": "web_search_result",
                "url": f"https://example.com/{n}",
                "title": n,
                "encrypted_content": f"encrypted-{n}",
            }
        ],
    }
    for n in "abc"
]
# The first result follows its call, and the other two calls are parallel.
SEARCH_BLOCKS = [SEARCH_CALLS[0], SEARCH_RESULTS[0], *SEARCH_CALLS[1:], *SEARCH_RESULTS[1:]]


def _build_search_response():
    start, *text_frames = build_frames(ANTHROPIC, TextSpec("Found."))
    frames = [start]
    for index, block in enumerate(SEARCH_BLOCKS, 1):
        frames.append(encode_named_frame("content_block_start", index=index, content_block=block))
        frames.append(encode_named_frame("content_block_stop", index=index))
    return b"".join(frames + text_frames)


def _build_grounded_image_response():
    text = "\N{SUN WITH FACE} Sunny today."
    segment = {"startIndex": len(text[:2].encode()), "endIndex": len(text[:7].encode())}
    grounding = {
        "groundingChunks": [{"web": {"uri": "https://example.com/sun", "title": "Sun"}}],
        "groundingSupports": [
            {"segment": segment | {"text": "Sunny"}, "groundingChunkIndices": [0]}
        ],
    }
    image = {
        "inlineData": {"mimeType": "image/png", "data": IMAGE_DATA},
        "thoughtSignature": "c2ln",
    }
    last_chunk = {"candidates": [{"finishReason": "STOP", "groundingMetadata": grounding}]}
    return (
        encode_gemini_chunk(image)
        + encode_gemini_chunk({"text": text})
        + f"data: {json.dumps(last_chunk)}\n\n".encode()
    )


def _add_paused_tool_loop(upstream):
    """The second step pauses after its first delta, until the returned URL is requested."""
    script, resume_event = add_tool_loop_script(upstream, ANTHROPIC), threading.Event()
    frames = script.replies[1].steps
    script.replies[1] = Reply(*frames[:3], resume_event, *frames[3:])
    path = f"/release/{script.name}"
    upstream.add_script(lambda _: resume_event.set() or b"", name=path)
    return script, upstream.url + path


@pytest.fixture(scope="module")
def runs(all_apis_gateway, upstream, tmp_path_factory):
    """Maps each run's name to its result and its script. One Node process runs them all."""

    def add_two_turn_script(first_response, api):
        return upstream.add_script(first_response, build_stream_body(api, TextSpec("OK")), api=api)

    paused_script, release_url = _add_paused_tool_loop(upstream)
    plans = {
        **{
            ("loop", api): ("toolLoop", add_tool_loop_script(upstream, api), {}) for api in ALL_APIS
        },
        **{
            ("truncated", api): ("toolLoop", add_truncated_script(upstream, api), {})
            for api in ALL_APIS
        },
        "reload": ("reloadInSecondStep", paused_script, {"releaseUrl": release_url}),
        "search": ("twoTurns", add_two_turn_script(_build_search_response(), ANTHROPIC), {}),
        "image": ("twoTurns", add_two_turn_script(_build_grounded_image_response(), GEMINI), {}),
    }
    arguments = [[scenario, script.model, options] for scenario, script, options in plans.values()]
    home = tmp_path_factory.mktemp("node")
    results = run_node_client("ui_chat.js", home, all_apis_gateway.url, json.dumps(arguments))
    return {
        name: (result, script)
        for (name, (_, script, _)), result in zip(plans.items(), results, strict=True)
    }


def _select_parts(result, part_type):
    assert "error" not in result
    return [part for part in result["message"]["parts"] if part["type"] == part_type]


@pytest.mark.parametrize("api", ALL_APIS)
def test_a_two_step_tool_loop_builds_one_message(runs, api):
    result, script = runs["loop", api]

    assert len(_select_parts(result, "step-start")) == 2
    assert "".join(part["text"] for part in _select_parts(result, "reasoning")) == THINKING_TEXT
    assert tuple(part["input"]["city"] for part in _select_parts(result, "tool-weather")) == CITIES
    assert [part["text"] for part in _select_parts(result, "text")] == [FINAL_TEXT]
    assert result["message"]["metadata"]["usage"]["output"] == 34
    assert not result["isResumable"]
    assert_tool_loop_requests(script)


@pytest.mark.parametrize("api", ALL_APIS)
def test_a_truncated_stream_is_an_error(runs, api):
    result, script = runs["truncated", api]

    assert result == {"error": "The provider closed the connection in mid-response."}
    assert len(script.requests) == 1


def test_a_reload_in_the_second_step_keeps_the_first_and_runs_no_tool_again(runs):
    result, script = runs["reload"]

    (question, partial_message), (_, message) = result["before"], result["after"]
    assert (result["status"], result["repeatedCalls"]) == ("ready", [])
    assert (result["after"][0], message["id"]) == (question, partial_message["id"])
    assert message["parts"][:-1] == partial_message["parts"][:-1]
    assert message["parts"][-1] == {"type": "text", "text": FINAL_TEXT, "state": "done"}
    assert len(script.requests) == 2


def test_provider_tools_become_parts_and_are_replayed_in_their_order(runs):
    result, script = runs["search"]

    calls = _select_parts(result, "tool-webSearch")
    assert [(part["state"], part["providerExecuted"], part["input"]) for part in calls] == [
        ("output-available", True, call["input"]) for call in SEARCH_CALLS
    ]
    urls = [f"https://example.com/{name}" for name in "abc"]
    assert [part["output"]["sources"][0]["url"] for part in calls] == urls
    assert [part["url"] for part in _select_parts(result, "source-url")] == urls
    assert script.requests[1].body["messages"][1]["content"][:-1] == SEARCH_BLOCKS


def test_a_generated_file_is_replayed_with_its_signature(runs):
    result, script = runs["image"]

    [file] = _select_parts(result, "file")
    assert (file["mediaType"], file["url"]) == ("image/png", f"data:image/png;base64,{IMAGE_DATA}")
    assert {IMAGE_DATA, "c2ln"} <= collect_strings(script.requests[1].body["contents"][1])


def test_a_citation_counts_utf16_code_units(runs):
    result, _ = runs["image"]

    [text], [source] = _select_parts(result, "text"), _select_parts(result, "source-url")
    [citation] = text["citations"]
    assert (citation["startIndex"], citation["endIndex"]) == (3, 8)
    assert (citation["source"]["id"], source["url"]) == (
        source["sourceId"],
        "https://example.com/sun",
    )
