"""Fuzzes the gateway's routes in this process. Requires atheris. Nothing is sent anywhere.

    python -m fuzz.routes request gemini -max_total_time=120

`request PROTOCOL` mutates a request, including the signature envelopes in its history, and sends
it to every provider API, by translation or passthrough. `response API` mutates a provider's frames
and reads them through each protocol. `continuation all` splices two mutated responses, and
`embeddings all` mutates an embedding request and its response.
"""

import json
import random
import sys
from functools import partial
from itertools import islice
from zlib import crc32

from fuzz import seeds
from fuzz.engine import (
    JsonMutator,
    collect_literal_fields,
    encode_json,
    instrument_modules,
    run_fuzzer,
    split_chunks,
)
from fuzz.gateway import MODEL, PROTOCOLS, InMemoryGateway, check_response
from streamweir.providers.adapters.registry import ADAPTERS
from tests.support.request_factory import ONE_MODEL_PER_API, PROVIDERS
from tests.support.response_builders import build_frames
from tests.support.upstream import ALL_APIS

# These providers are never forwarded to.
MODEL_BY_API = {
    PROVIDERS[name].api: f"{name}/model"
    for name in ("messages", "responses", "chat", "genai", "interactions", "converse")
}
MODELS = [
    *ONE_MODEL_PER_API,
    *MODEL_BY_API.values(),
    "anthropic/claude-haiku-4-5",
    "deepseek/deepseek-reasoner",
    "mistral/mistral-large-latest",
    "openrouter/anthropic/claude-haiku-4.5",
    "converse/us.amazon.nova-2-lite-v1:0",
]
PASSTHROUGH_MODELS = dict(zip(("messages", "responses", "gemini"), ONE_MODEL_PER_API, strict=False))
OTHER_PATHS = {
    "native": ["/v1/complete"],
    "messages": ["/v1/messages/count_tokens"],
    "responses": ["/v1/responses/input_tokens", "/v1/responses/compact"],
    "gemini": [f"/v1beta/models/{MODEL}:{method}" for method in ("generateContent", "countTokens")],
}
REQUEST_PACKAGES = {
    "native": "providers.encoding",
    "chat": "compat.openai_chat",
    "responses": "compat.openai_responses",
    "messages": "compat.anthropic_messages",
    "gemini": "compat.gemini",
    "ui": "compat.ai_sdk_ui",
    "ag-ui": "compat.ag_ui",
    "pi": "compat.pi",
}
# What the key `restricted` must never get through to a provider.
STATE_FIELDS = {"previous_response_id", "conversation", "container", "mcp_servers", "cachedContent"}
PROVIDER_TOOL_PREFIXES = (
    *("web_", "code_", "mcp", "file_search", "image_generation"),
    *("googleSearch", "google_search", "urlContext", "url_context", "codeExecution"),
)
VALID_CHUNKS = {api: build_frames(api, *seeds.MIXED_BLOCKS) for api in ALL_APIS}

gateway = InMemoryGateway({model.partition("/")[0] for model in MODELS})


def get_api(model):
    return PROVIDERS[model.partition("/")[0]].api


def check_request(protocol, data):
    generator = random.Random(crc32(data))
    path = generator.choice([PROTOCOLS[protocol][0]] * 4 + OTHER_PATHS.get(protocol, []))
    key = generator.choice(["unrestricted", "restricted", "budget"])
    for model in filter(None, [generator.choice(MODELS), PASSTHROUGH_MODELS.get(protocol)]):
        status, text = gateway.post(path, data, model, [VALID_CHUNKS[get_api(model)]], key)
        if path == PROTOCOLS[protocol][0]:
            check_response(protocol, text, is_forwarded=model == PASSTHROUGH_MODELS.get(protocol))
        assert status < 500 or gateway.provider_bodies, f"{status}: {text}"
        for body in gateway.provider_bodies if key == "restricted" else ():
            check_access(body)


def check_access(body):
    assert not any(map(body.get, STATE_FIELDS)), f"state: {body}"
    tools = body.get("tools")
    for tool in tools if isinstance(tools, list) else [tools]:
        fields = tool.items() if isinstance(tool, dict) else ()
        for name in (
            str(value) if key == "type" else key for key, value in fields if value is not None
        ):
            assert not name.startswith(PROVIDER_TOOL_PREFIXES), f"tool: {body}"


def read_response(protocol, model, responses, is_streamed=True, **fields):
    path, body = PROTOCOLS[protocol][0], seeds.MINIMAL_BODIES[protocol] | fields
    if not is_streamed:
        path = path.replace("streamGenerateContent?alt=sse", "generateContent")
        body = {name: value for name, value in body.items() if name != "stream"}
    status, text = gateway.post(path, encode_json(body), model, responses)
    is_forwarded = model == PASSTHROUGH_MODELS.get(protocol)
    return status, None if is_forwarded else check_response(protocol, text)


def build_next_request(protocol, response):
    """Appends `response` to the history, as the protocol's client does."""
    body, field = seeds.MINIMAL_BODIES[protocol], "messages"
    match protocol:
        case "native":
            turn = [response[-1]["message"]]
        case "chat":
            turn = [response["choices"][0]["message"]]
        case "messages":
            turn = [{"role": "assistant", "content": response["content"]}]
        case "responses":
            field, turn = "input", response["output"]
        case "gemini":
            field, turn = "contents", [response["candidates"][0]["content"]]
        case "pi":
            tokens = filter(None, (frame.get("contentSignature") for frame in response))
            blocks = [{"type": "thinking", "thinking": "", "thinkingSignature": t} for t in tokens]
            messages = [seeds.USER_MESSAGE, {"role": "assistant", "content": blocks}]
            return body | {"context": {"messages": [*messages, seeds.USER_MESSAGE]}}
        case "ag-ui":
            tokens = filter(None, (frame.get("encryptedValue") for frame in response))
            turn = [{"role": "reasoning", "content": "", "encryptedValue": t} for t in tokens]
        case "ui":
            parts = [
                {"text": "a", **frame, "type": frame["type"].removesuffix("-end")}
                | ({"type": "tool-a", "state": "output-available"} if "toolCallId" in frame else {})
                for frame in response
                if "providerMetadata" in frame
            ]
            turn = [seeds.build_ui_message("assistant", *parts)]
    return body | {field: [*body[field], *turn, *body[field]]}


def check_provider_response(api, data):
    """A client must be able to send a response back, whatever the provider put in it."""
    generator, model = random.Random(crc32(data)), MODEL_BY_API[api]
    chunks = list(seeds.encode_frames(api, json.loads(data)))
    chunks = split_chunks(b"".join(chunks)) if generator.random() < 0.05 else chunks
    protocol = generator.choice(list(seeds.MINIMAL_BODIES))
    if generator.random() < 0.1:
        for protocol, model in PASSTHROUGH_MODELS.items():
            if get_api(model) == api:
                read_response(protocol, model, [chunks])
    elif generator.random() < 0.6:
        read_response(protocol, model, [chunks])
    elif (result := read_response(protocol, model, [chunks], is_streamed=False))[0] == 200:
        body = encode_json(build_next_request(protocol, result[1]))
        model = generator.choice([model, generator.choice(MODELS)])
        status, text = gateway.post(
            PROTOCOLS[protocol][0], body, model, [VALID_CHUNKS[get_api(model)]]
        )
        assert status == 200, f"{protocol} {text[-60:]}: {model} {text} {body}"


def check_continuation(data):
    """The input is an API and two responses. The first is cut, unless it pauses its turn."""
    generator, case = random.Random(crc32(data)), json.loads(data)
    if (api := case.get("api")) in ALL_APIS:
        first, second = (list(seeds.encode_frames(api, case.get(name))) for name in ("a", "b"))
        responses = [first[: generator.randint(0, len(first))], second, first]
        protocol = generator.choice(["native", "native", "ui"])
        read_response(
            protocol,
            generator.choice([m for m in MODELS if get_api(m) == api]),
            responses,
            recovery="continue",
        )


def check_embeddings(data):
    generator, case = random.Random(crc32(data)), json.loads(data)
    model = generator.choice(["chat/model", "responses/model", "genai/model", "interactions/model"])
    body, chunks = encode_json(case.get("request")), split_chunks(encode_json(case.get("response")))
    status, text = gateway.post(PROTOCOLS["embeddings"][0], body, model, [chunks])
    response = check_response("embeddings", text)
    if status == 200:
        assert [item["index"] for item in response["data"]] == list(range(len(response["data"])))
        assert len({len(item["embedding"]) for item in response["data"]}) == 1


def list_request_seeds(protocol):
    """Adds a second turn for each API's responses, whose history has signature envelopes."""
    bodies = seeds.list_request_bodies(protocol)
    for model in ONE_MODEL_PER_API:
        if model == PASSTHROUGH_MODELS.get(protocol):
            model = MODEL_BY_API[get_api(model)]
        for frames in islice(seeds.iterate_responses(get_api(model)), 2):
            chunks = list(seeds.encode_frames(get_api(model), frames))
            status, response = read_response(protocol, model, [chunks], is_streamed=False)
            assert status == 200, response
            bodies.append(build_next_request(protocol, response))
    return bodies


def list_continuation_seeds():
    for api in ALL_APIS:
        responses = list(islice(seeds.iterate_responses(api), 3))
        yield from ({"api": api, "a": a, "b": b} for a in responses for b in responses)
        paused = json.dumps(responses[-1]).replace('"end_turn"', '"pause_turn"')
        yield {"api": api, "a": [*json.loads(paused), *[{}] * 30], "b": responses[0]}


def list_embedding_seeds():
    for vector in ([0.5, -1], "AAAAPwAAgL8="):
        response = {
            "data": [{"index": index, "embedding": vector} for index in (1, 0)],
            "embeddings": [{"values": vector}] * 2,
            "usage": {"prompt_tokens": 2, "cost": 0.1},
        }
        for inputs, encoding in ((["a", "b"], "float"), (["a", "b"], "base64"), ([[1], [2]], None)):
            request = {"model": MODEL, "input": inputs, "encoding_format": encoding}
            yield {"request": request | {"dimensions": 2, "user": "u"}, "response": response}


def main(target, name, *flags):
    match target:
        case "request":
            check, documents = partial(check_request, name), list_request_seeds(name)
            module_names = [REQUEST_PACKAGES[name], "passthrough", "signature", "request_builder"]
            patterns = (
                "api/compat/**/*.py",
                "providers/encoding/*.py",
                "providers/json_schema/*.py",
            )
        case "response":
            check, documents = (
                partial(check_provider_response, name),
                list(seeds.iterate_responses(name)),
            )
            module_names = [type(ADAPTERS[name]).__module__, "block_builder", "text_ranges"]
            patterns = ("providers/decoding/*.py", "support/*.py")
        case "continuation":
            check, documents, patterns = check_continuation, list(list_continuation_seeds()), ()
            module_names = ["continuation"]
        case "embeddings":
            check, documents = check_embeddings, list(list_embedding_seeds())
            module_names = ["embeddings"]
            patterns = ("api/test_embeddings.py",)
        case _:
            sys.exit(__doc__)
    # Some modules are imported by the first request that needs them.
    check(encode_json(documents[0]))
    instrument_modules(*module_names)
    paths = [path for pattern in patterns for path in sorted(seeds.TESTS_DIRECTORY.glob(pattern))]
    # One invalid field ends the parsing of a request, but not the decoding of a response.
    mutate = JsonMutator(
        documents, collect_literal_fields(paths), 2 if target in ("request", "embeddings") else 6
    )
    run_fuzzer(
        lambda data: data.strip() and check(data), map(encode_json, documents), mutate, flags
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
