"""A real model behind three adapters. It runs only when both variables are set:

    LLAMA_SERVER=llama-server LLAMA_GGUF=model.gguf pytest tests/providers/test_llama_cpp.py

Any instruction-tuned model that has no thinking phase works; SmolLM2-135M-Instruct is enough.
"""

import json
import os
import random
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

from tests.support.fault_proxy import ConnectionFault, FaultProxy
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.server import build_clean_environment, find_free_port
from tests.support.upstream import wait_until

BASE_PATHS = {"anthropic-messages": "", "openai-responses": "/v1", "openai-chat": "/v1"}
CONTEXT_TOKENS = 512
QUESTION = {"role": "user", "content": "What is the capital of France?"}
CONTINUED_PROMPTS = [
    "Explain in three sentences why the sky is blue.",
    "List five fruits, one on each line.",
    "Write a Python function that reverses a string.",
    "Tell a short story about a lighthouse.",
]
CUTS_PER_PROMPT = 5
# Faults apply to new connections, so none may be reused.
RESPONSE_END = ConnectionFault(b"\r\n0\r\n\r\n")
PROGRAM, GGUF = os.environ.get("LLAMA_SERVER"), os.environ.get("LLAMA_GGUF")

pytestmark = pytest.mark.skipif(
    not (PROGRAM and GGUF),
    reason="set LLAMA_SERVER to llama.cpp's server binary and LLAMA_GGUF to a model file",
)


@pytest.fixture(scope="module")
def llama_url(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("llama"), find_free_port()
    url, log = f"http://127.0.0.1:{port}", home / "output.log"
    options = f"--host 127.0.0.1 --port {port} -c {CONTEXT_TOKENS} -np 1 -t 1 --offline --no-ui"
    command = [PROGRAM, "-m", Path(GGUF).resolve(), *options.split()]

    def has_loaded():
        assert process.poll() is None, log.read_text()
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/health", trust_env=False).is_success

    with (
        log.open("wb") as log_file,
        subprocess.Popen(
            command, env=build_clean_environment(home), stdout=log_file, stderr=log_file
        ) as process,
    ):
        try:
            wait_until(has_loaded, 120)
            yield url
        finally:
            process.kill()


@pytest.fixture(scope="module")
def llama_gateway(llama_url, start_module_gateway):
    return start_module_gateway(
        "".join(
            f'[providers.llama-{api}]\napi = "{api}"\nbase_url = "{llama_url}{path}"\n'
            'api_key_env = "UPSTREAM_KEY"\n'
            for api, path in BASE_PATHS.items()
        )
    )


@pytest.fixture(params=BASE_PATHS)
def fetch_events(request, llama_gateway):
    def fetch(**fields):
        defaults = {"temperature": 0, "maxTokens": 60, "coalesceMs": 0}
        return llama_gateway.fetch_events(f"llama-{request.param}/model", **defaults | fields)

    return fetch


def count_input_tokens(message):
    return message["usage"]["totalTokens"] - message["usage"]["output"]


def test_an_answer_streams_in_deltas_with_the_servers_own_counts(fetch_events):
    events = fetch_events(messages=[QUESTION])
    done = assert_event_grammar(events)
    assert done["reason"] == "stop", done
    assert "Paris" in get_message_text(done["message"])
    delta_count = sum(event["type"] == "text_delta" for event in events)
    assert 1 < delta_count <= done["message"]["usage"]["output"]
    assert "estimated" not in done["message"]["usage"]


def test_final_message_is_accepted_as_history(fetch_events):
    first = assert_event_grammar(fetch_events(messages=[QUESTION]))["message"]
    done = assert_event_grammar(
        fetch_events(messages=[QUESTION, first], prompt="Which city did you just name?")
    )
    assert done["type"] == "done", done
    assert "Paris" in get_message_text(done["message"])
    assert count_input_tokens(done["message"]) > first["usage"]["totalTokens"]


def test_max_tokens_truncates_the_response(fetch_events):
    done = assert_event_grammar(
        fetch_events(prompt="Write a long story about a fox.", maxTokens=16)
    )
    assert (done["type"], done["message"]["usage"]["output"]) == ("done", 16)
    # llama.cpp's Responses route reports a truncated response as `completed`.
    if done["message"]["api"] != "openai-responses":
        assert done["reason"] == "length"


def test_prompt_above_the_context_window_is_an_overflow_and_is_not_retried(fetch_events):
    terminal = assert_event_grammar(fetch_events(prompt="one two three " * CONTEXT_TOKENS))
    assert (terminal["error"]["code"], terminal["error"]["retryable"]) == (
        "context_overflow",
        False,
    )
    assert terminal["message"]["timing"]["attempts"] == 1


@pytest.mark.parametrize("api", ["openai-chat", "anthropic-messages"])
def test_cut_response_is_continued_without_repeated_or_missing_text(api, llama_url, start_gateway):
    """With `-s`, prints how many continued responses equal the uninterrupted one."""
    proxy, generator = FaultProxy(httpx2.URL(llama_url).port, []), random.Random(api)
    gateway = start_gateway(
        f'[retry]\nbase_delay = 0\n[providers.llamacpp]\napi = "{api}"\n'
        f'base_url = "{proxy.url}{BASE_PATHS[api]}"\n'
    )
    fields = {"temperature": 0, "maxTokens": 100, "recovery": "continue"}

    def fetch_message(**conversation):
        terminal = assert_event_grammar(
            gateway.fetch_events("llamacpp/model", **fields, **conversation)
        )
        assert terminal["type"] == "done", terminal
        return terminal["message"]

    equal_count = 0
    for prompt in CONTINUED_PROMPTS:
        proxy.faults, proxy.response_byte_count = [RESPONSE_END], 0
        expected = get_message_text(fetch_message(prompt=prompt))
        byte_count = proxy.response_byte_count
        for _ in range(CUTS_PER_PROMPT):
            proxy.faults = [
                ConnectionFault(generator.randrange(1500, byte_count * 4 // 5)),
                RESPONSE_END,
            ]
            message = fetch_message(prompt=prompt)
            text, (join,) = get_message_text(message), message["joins"]
            offset = join["offset"]

            # Greedy decoding may diverge later, as batching changes rounding, but not at the join.
            assert text[: offset + 1] == expected[: offset + 1], json.dumps([text, expected])
            # The token limit may end the two texts at different points.
            length = min(len(text), len(expected)) if message["stopReason"] == "length" else None
            equal_count += text[:length] == expected[:length]
    proxy.close()
    print(f"{api}: {equal_count} of {len(CONTINUED_PROMPTS) * CUTS_PER_PROMPT} are equal")
