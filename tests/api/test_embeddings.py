"""/v1/embeddings, through a real gateway and a scripted provider."""

import base64
import json
import socket
import struct

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamweir.providers.embeddings.vectors import VectorExtractor
from tests.support.key_helpers import (
    build_auth_headers,
    build_key_toml,
    fetch_metric_total,
    fetch_usage_report,
    read_log_entries,
)
from tests.support.upstream import DROP, HANG, UPSTREAM_KEY, Reply, build_error_reply, wait_until

CHAT, RESPONSES, GEMINI = "openai-chat", "openai-responses", "google-generative-ai"
ADMIN = build_auth_headers("admin")
HOOK = """
from streamweir.gateway.hooks import Refusal

def redact(request, context):
    texts = [message.content for message in request.messages or ()]
    if "forbidden" in texts:
        raise Refusal("This input is not allowed.")
    if "card 1234" in texts:
        return request.model_copy(update={"messages": [
            message.model_copy(update={"content": message.content.replace("1234", "****")})
            for message in request.messages
        ]})
"""


@pytest.fixture(scope="module")
def server(start_module_gateway, upstream, tmp_path_factory):
    home = tmp_path_factory.mktemp("embeddings")
    (home / "hooks.py").write_text(HOOK)
    keys = [
        build_key_toml("admin"),
        build_key_toml("ledger"),
        build_key_toml("partial"),
        build_key_toml("failing"),
        build_key_toml("disconnecting"),
        build_key_toml("budget", usd_per_day=0.5),
        build_key_toml("rate", requests_per_minute=1),
        build_key_toml("listed", models=["demo/*"]),
    ]
    return start_module_gateway(
        f"""
[retry]
max_attempts = 2
base_delay = 0
[hooks]
before_request = "{home / "hooks.py"}:redact"
[prices."{CHAT}/*"]
input = 10
output = 0
[models.mixed]
targets = ["{CHAT}/shared-id", "{CHAT}/other-id", "{RESPONSES}/shared-id"]
weights = [0, 1, 0]
[providers.cloud]
cloud = "azure"
api = "openai-responses"
base_url = "{upstream.url}"
api_key_env = "UPSTREAM_KEY"
{"".join(keys)}""",
        home=home,
    )


def compute_vector(item):
    return [float(len(item)), 0.5, -0.25]


def encode_base64(vector):
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def build_json_reply(payload):
    return Reply(
        json.dumps(payload, indent=2).encode(), headers={"content-type": "application/json"}
    )


def embed_as_openai(request, encode=None):
    """Lists the vectors in reverse, since only `index` orders them."""
    is_base64 = request.body.get("encoding_format") == "base64"
    encode = encode or (encode_base64 if is_base64 else list)
    inputs = list(enumerate(request.body["input"]))
    data = [{"embedding": encode(compute_vector(item)), "index": i} for i, item in inputs[::-1]]
    return build_json_reply({"data": data, "usage": {"prompt_tokens": 100 * len(inputs)}})


def embed_as_gemini(request):
    texts = [item["content"]["parts"][0]["text"] for item in request.body["requests"]]
    embeddings = [{"values": compute_vector(text)} for text in texts]
    usage = {"promptTokenCount": len(texts)}
    return build_json_reply({"embeddings": embeddings, "usageMetadata": usage})


def post_embeddings(server, model, inputs="Hello", key="admin", **fields):
    body = {"model": model, "input": inputs, **fields}
    return server.http.post("/v1/embeddings", json=body, headers=build_auth_headers(key))


def list_vectors(response):
    assert response.status_code == 200, response.text
    return [item["embedding"] for item in response.json()["data"]]


@pytest.mark.parametrize("encoding", ["float", "base64"])
@pytest.mark.parametrize(
    ("api", "reply", "path"),
    [
        (CHAT, embed_as_openai, "/v1/embeddings"),
        (RESPONSES, embed_as_openai, "/v1/embeddings"),
        (CHAT, lambda request: embed_as_openai(request, list), "/v1/embeddings"),
        (CHAT, lambda request: embed_as_openai(request, encode_base64), "/v1/embeddings"),
        (GEMINI, embed_as_gemini, "/v1/models/{}:batchEmbedContents"),
    ],
)
def test_vectors_are_in_input_order_and_in_the_requested_encoding(
    server, upstream, api, reply, path, encoding
):
    script, inputs = upstream.add_script(reply, api=api), ["a", "bb", "ccc"]

    response = post_embeddings(server, script.model, inputs, encoding_format=encoding, dimensions=3)

    encode = encode_base64 if encoding == "base64" else list
    assert list_vectors(response) == [encode(compute_vector(text)) for text in inputs]
    assert [item["index"] for item in response.json()["data"]] == [0, 1, 2]
    assert script.requests[0].path == path.format(script.name)


def test_openai_sdk_reads_the_response(server, upstream):
    script = upstream.add_script(embed_as_openai, api=CHAT)
    client = openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="secret-of-admin", http_client=server.http
    )

    result = client.embeddings.create(model=script.model, input=[[1, 2], [3]], user="ann")

    assert [item.embedding for item in result.data] == [[2, 0.5, -0.25], [1, 0.5, -0.25]]
    assert (result.usage.prompt_tokens, result.usage.cost) == (200, 0.002)
    assert script.requests[0].body == {
        "model": script.name,
        "input": [[1, 2], [3]],
        "user": "ann",
        "encoding_format": "base64",
    }


def test_azure_request_has_the_cloud_path(server, upstream):
    script = upstream.add_script(embed_as_openai)

    assert list_vectors(post_embeddings(server, f"cloud/{script.name}")) == [[5, 0.5, -0.25]]
    assert script.requests[0].path == "/openai/v1/embeddings"


def test_gemini_batches_are_split_and_a_retry_resends_only_the_failed_one(server, upstream):
    script = upstream.add_script(
        embed_as_gemini, build_error_reply(503), embed_as_gemini, api=GEMINI
    )
    inputs = ["x" * length for length in range(1, 251)]

    response = post_embeddings(server, script.model, inputs, "partial", dimensions=3, user="ann")

    assert list_vectors(response) == list(map(compute_vector, inputs))
    assert len(script.requests) == 4
    assert max(len(request.body["requests"]) for request in script.requests) == 100
    assert script.requests[0].body["requests"][0]["embedContentConfig"] == {
        "outputDimensionality": 3
    }
    assert response.json()["usage"] == {"prompt_tokens": 250, "total_tokens": 250}
    assert response.json()["warnings"] == ["`user` was not sent to this provider."]
    assert fetch_usage_report(server, "partial")["total"]["input"] == 250


def test_failure_after_a_billed_batch_is_charged_and_not_retryable(server, upstream):
    script = upstream.add_script(embed_as_gemini, build_error_reply(503), api=GEMINI)

    response = post_embeddings(server, script.model, ["a"] * 200, "failing")

    assert (response.status_code, response.headers["x-should-retry"]) == (503, "false")
    assert fetch_usage_report(server, "failing")["total"]["input"] == 100


def test_fallback_uses_another_provider_but_never_another_model(server, upstream):
    failure = build_error_reply(503)
    shared = upstream.add_script(failure, failure, embed_as_openai, failure, name="shared-id")
    other = upstream.add_script(embed_as_openai, name="other-id")

    assert post_embeddings(server, "mixed").status_code == 200
    assert post_embeddings(server, "mixed").status_code == 503
    assert (len(shared.requests), other.requests) == (7, [])


def test_usage_is_in_the_ledger_the_log_and_the_metrics(server, upstream):
    script = upstream.add_script(embed_as_openai, api=CHAT)

    post_embeddings(server, script.model, ["private text", "b"], "ledger")

    total = fetch_usage_report(server, "ledger")["total"]
    assert (total["requests"], total["input"], total["cost"]) == (1, 200, 0.002)
    wait_until(lambda: read_log_entries(server, key="ledger", model=script.model))
    assert fetch_metric_total(server, "tokens_total", build_auth_headers("ledger")) == 200
    assert "private text" not in server.output


def test_key_limits_reject_before_the_provider_is_called(server, upstream):
    script = upstream.add_script(embed_as_openai, api=CHAT)

    statuses = [
        post_embeddings(server, script.model, key="unknown").status_code,
        post_embeddings(server, script.model, key="listed").status_code,
        post_embeddings(server, f"{GEMINI}/unpriced", key="budget").status_code,
    ]

    assert (statuses, script.requests) == ([401, 403, 403], [])
    assert [post_embeddings(server, script.model, key="rate").status_code for _ in "ab"] == [
        200,
        429,
    ]


@pytest.mark.parametrize("inputs", ["word " * 20_000, [7] * 50_000], ids=["text", "tokens"])
def test_open_request_reserves_the_budget(server, upstream, inputs):
    statuses = []

    def send_second_request(request):
        statuses.append(post_embeddings(server, script.model, key="budget").status_code)
        return embed_as_openai(request)

    script = upstream.add_script(send_second_request, embed_as_openai, api=CHAT)

    statuses.append(post_embeddings(server, script.model, inputs, "budget").status_code)
    statuses.append(post_embeddings(server, script.model, key="budget").status_code)

    assert statuses == [429, 200, 200]


def test_disconnect_closes_the_upstream_request_and_bills_an_estimate(server, upstream):
    script = upstream.add_script(Reply(before_headers=HANG), api=CHAT)
    body = json.dumps({"model": script.model, "input": [[1, 2, 3]]})
    head = (
        f"host: localhost\r\nauthorization: {build_auth_headers('disconnecting')['authorization']}"
    )

    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        request = f"POST /v1/embeddings HTTP/1.1\r\n{head}\r\ncontent-length: {len(body)}\r\n\r\n"
        connection.sendall((request + body).encode())
        received = script.wait_for_request()

    assert received.disconnect_event.wait(10)
    total = fetch_usage_report(server, "disconnecting")["total"]
    assert (total["input"], total["estimatedRequests"]) == (3, 1)


def test_stalled_response_times_out(start_gateway, upstream):
    script = upstream.add_script(Reply(b'{"data":[', HANG), api=CHAT)
    server = start_gateway("retry.max_attempts = 1\ntimeouts.idle = 0.5")

    response = post_embeddings(server, script.model)

    assert response.status_code == 504
    assert "timeouts.idle" in response.json()["error"]["message"]


def test_hook_rewrites_or_refuses_the_inputs(server, upstream):
    script = upstream.add_script(embed_as_openai, api=CHAT)

    assert post_embeddings(server, script.model, "forbidden").status_code == 403
    assert post_embeddings(server, script.model, ["a", "card 1234"]).status_code == 200
    assert [request.body["input"] for request in script.requests] == [["a", "card ****"]]


@pytest.mark.parametrize(
    ("reply", "status", "expected"),
    [
        (Reply(b"<html>"), 502, "is not JSON"),
        (Reply(b'{"data":[{"embedding":[1', DROP), 502, "closed the connection"),
        (build_json_reply({"data": []}), 502, "one vector for each"),
        (build_json_reply({"data": [{"embedding": [1, 2], "index": 0}] * 2}), 502, "one vector"),
        (build_json_reply({"data": [{"embedding": [1, None]}] * 2}), 502, "32-bit floats"),
        (build_json_reply({"data": [{"embedding": "AAA="}] * 2}), 502, "32-bit floats"),
        (build_json_reply({"data": [{"embedding": [1]}, {"embedding": [1, 2]}]}), 502, "lengths"),
        (build_json_reply({"data": [{"embedding": [1, 2, 3]}] * 2}), 400, "ignored `dimensions`"),
        (build_json_reply({"error": {"message": "Too busy", "code": 503}}), 503, "Too busy"),
        (build_error_reply(400, {"error": {"message": f"Bad {UPSTREAM_KEY}"}}), 400, "[redacted]"),
    ],
)
def test_invalid_response_is_an_error(server, upstream, reply, status, expected):
    script = upstream.add_script(reply, api=CHAT)

    response = post_embeddings(server, script.model, ["a", "b"], dimensions=2)

    assert response.status_code == status
    assert expected in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"input": []}, "1 to 2048 items"),
        ({"input": ["a"] * 2049}, "1 to 2048 items"),
        ({"input": ""}, "`input[0]`"),
        ({"input": ["a", [1]]}, "`input[1]`"),
        ({"input": [1, "a"]}, "`input[0]`"),
        ({"input": [[-1]]}, "`input[0]`"),
        ({"input": None}, "`input`"),
        ({"dimensions": 0}, "`dimensions`"),
        ({"encoding_format": "int8"}, "`encoding_format`"),
        ({"model": "anthropic-messages/any"}, "serves no embeddings"),
        ({"model": f"{GEMINI}/any", "input": [1, 2]}, "token arrays"),
    ],
)
def test_invalid_request_names_its_cause(server, fields, expected):
    body = {"model": "demo/echo", "input": "a", **fields}

    response = server.http.post("/v1/embeddings", json=body, headers=ADMIN)

    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert expected in error["message"]


def test_demo_vectors_are_closer_for_similar_texts(server):
    inputs = ["the red fox", "The red dog", "quarterly tax filing"] * 100

    first, similar, unrelated, *_ = list_vectors(
        post_embeddings(server, "demo/echo", inputs, dimensions=1024)
    )

    similarities = [sum(map(float.__mul__, first, other)) for other in (first, similar, unrelated)]
    assert similarities == pytest.approx([1, 2 / 3, 0])


@given(
    st.lists(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1)),
    st.integers(1, 200),
    st.sampled_from([list, encode_base64]),
    st.sampled_from(["float", "base64"]),
)
def test_extraction_is_independent_of_chunk_boundaries(vectors, chunk_size, encode, encoding):
    label = 'a "embedding": [1] in text'
    data = [{"object": "embedding", "embedding": encode(vector)} for vector in vectors]
    body = json.dumps({"model": label, "data": data}, indent=1).replace("/", "\\/").encode()
    extractor = VectorExtractor(encoding, len(body))

    for start in range(0, len(body), chunk_size):
        extractor.feed(body[start : start + chunk_size])

    expected = vectors if encoding == "float" else list(map(encode_base64, vectors))
    assert [json.loads(vector) for vector in extractor.vectors] == expected
    assert extractor.dimensions == set(map(len, vectors))
    expected_data = [{"object": "embedding", "embedding": index} for index in range(len(vectors))]
    assert extractor.decode_envelope() == {"model": label, "data": expected_data}
