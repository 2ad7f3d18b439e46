"""Attribution, the request log and its statistics, through a real gateway."""

import csv
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamweir.accounting.request_log.refusal_limiter import MAX_REFUSALS_PER_SOURCE
from streamweir.client import Client
from streamweir.stream.usage_report import GroupedUsageReport
from tests.support.key_helpers import (
    COMPLETE_BODY,
    PRICES_TOML,
    RESPONSE_COST,
    build_auth_headers,
    build_key_toml,
    read_log_entries,
)
from tests.support.server import parse_events
from tests.support.upstream import HANG, UPSTREAM_KEY, Reply, build_error_reply, wait_until

ADMIN_KEY = "secret-of-admin"
WEB_HEADERS = build_auth_headers("web")
PROMPT = 'Zoë\'s "Blumenthal" merger\ncloses on 48213'
PRIVATE_WORDS = ("Blumenthal", "merger", "48213", "secret-of", UPSTREAM_KEY)
MESSAGES = [{"role": "user", "content": PROMPT}]
CONFIG = f"""
[retry]
base_delay = 0.05
[limits]
request_bytes = 100_000
{PRICES_TOML}
{build_key_toml("web")}
{build_key_toml("reports")}
{build_key_toml("none", models=[])}
{build_key_toml("zero-budget", usd_per_day=0)}
"""


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def gateway(request, start_module_gateway):
    variables = {"STREAMWEIR_ADMIN_KEY": ADMIN_KEY}
    if request.param == "postgresql":
        variables["STREAMWEIR_DATABASE_URL"] = request.getfixturevalue("postgres").create_database()
    return start_module_gateway(CONFIG, **variables)


def fetch_admin(gateway, path, **query):
    return gateway.http.get(f"/admin/{path}", params=query, headers=build_auth_headers("admin"))


def fetch_json(gateway, path, **query):
    response = fetch_admin(gateway, path, **query)
    assert response.status_code == 200, response.text
    return response.json()


def fetch_entry(gateway, response):
    request_id = response.headers.get("x-streamweir-request-id", response.headers["x-request-id"])
    return fetch_json(gateway, f"requests/{request_id}")


def wait_for_log_line(gateway, entry):
    [line] = wait_until(lambda: read_log_entries(gateway, request_id=entry["id"]))
    return line


def assert_has_no_content(*documents):
    assert not [word for word in PRIVATE_WORDS if word in json.dumps(documents)]


def test_entry_has_each_attempt_with_the_provider_response(gateway, upstream):
    success = Reply(COMPLETE_BODY, headers={"request-id": "req_2"})
    model = upstream.add_script(build_error_reply(529, request_id="req_1"), success).model
    response = gateway.post(model, headers=WEB_HEADERS, user="ann", tags=["b", "a", "b"])

    entry = fetch_entry(gateway, response)

    expected = {"key": "web", "user": "ann", "tags": ["a", "b"], "model": model, "outcome": "ok"}
    expected |= {"route": "POST /v1/stream", "status": 200, "cost": RESPONSE_COST}
    assert entry.items() >= expected.items()
    first, second = entry["attempts"]
    assert (first["providerStatus"], first["providerRequestId"]) == (529, "req_1")
    assert first["error"] == {"code": "overloaded", "message": "failed with 529"}
    assert (second["providerStatus"], second["providerRequestId"]) == (200, "req_2")
    assert first["startMs"] + first["durationMs"] <= second["startMs"] + 1
    assert second["startMs"] <= second["firstContentMs"] == entry["firstContentMs"]
    for entry_id in (response.headers["x-stream-id"], entry["sequence"]):
        assert fetch_json(gateway, f"requests/{entry_id}") == entry
    line = wait_for_log_line(gateway, entry)
    assert (line["provider_status"], line["provider_request_id"]) == (200, "req_2")
    assert line["earlier_attempts"][0]["provider_request_id"] == "req_1"


def test_hedged_attempts_overlap(gateway, upstream):
    slow, fast = upstream.add_script(Reply(HANG)).model, upstream.add_script(COMPLETE_BODY).model
    response = gateway.post(slow, headers=WEB_HEADERS, fallbacks=[fast], hedgeAfterMs=50)

    entry = fetch_entry(gateway, response)

    loser, winner = entry["attempts"]
    assert (loser["model"], loser["error"]["code"], winner["model"]) == (slow, "aborted", fast)
    assert loser["startMs"] < winner["startMs"] <= loser["startMs"] + loser["durationMs"]
    assert (entry["requestedModel"], entry["model"]) == (slow, fast)
    assert "was cancelled in a hedge" in entry["warnings"][0]
    assert wait_for_log_line(gateway, entry)["warnings"] == entry["warnings"]


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/messages", "/v1/chat/completions"])
def test_provider_error_is_logged_without_the_quoted_prompt(gateway, upstream, path):
    message = f"Bad frobnicator: {json.dumps(PROMPT)}, near {PROMPT[6:20]}. {UPSTREAM_KEY[:-2]}"
    reply = build_error_reply(400, {"error": {"message": message}}, request_id="req_3")
    fields = {} if path == "/v1/stream" else {"max_tokens": 5}
    response = gateway.post(
        upstream.add_script(reply).model, path, WEB_HEADERS, messages=MESSAGES, **fields
    )

    entry = fetch_entry(gateway, response)

    line = wait_for_log_line(gateway, entry)
    assert (entry["outcome"], entry["status"]) == ("error", response.status_code)
    assert entry["error"]["message"].startswith("Bad frobnicator: ")
    assert (line["provider_status"], line["provider_request_id"]) == (400, "req_3")
    assert_has_no_content(entry, line)
    assert UPSTREAM_KEY[:-2] not in line["error"]


@pytest.mark.parametrize(
    ("status", "key_name", "method", "path", "fields"),
    [
        (400, "web", "POST", "/v1/stream", {"messages": [{"role": PROMPT}]}),
        (400, "web", "POST", "/v1/stream", {PROMPT: 1}),
        (400, "web", "GET", "/v1/stream?model=demo/echo&Blumenthal+merger", None),
        (401, "unknown", "GET", "/v1/stream?prompt=Blumenthal&key=secret-of-web", None),
        (403, "none", "POST", "/v1/messages", {"max_tokens": 5}),
        (404, "web", "POST", "/v1/stream", {"model": f"{PROMPT}/x"}),
        (404, "web", "GET", "/v1/Blumenthal/merger", None),
        (413, "web", "POST", "/v1/stream", {"prompt": PROMPT * 5000}),
        (429, "zero-budget", "POST", "/v1/chat/completions", {}),
    ],
)
def test_refusal_is_logged_without_content(gateway, status, key_name, method, path, fields):
    body = None
    if fields is not None:
        body = {"model": "anthropic-messages/m", "messages": MESSAGES} | fields
    response = gateway.http.request(method, path, json=body, headers=build_auth_headers(key_name))

    entry = fetch_entry(gateway, response)

    line = wait_for_log_line(gateway, entry)
    assert response.status_code == entry["status"] == status
    assert (entry["outcome"], entry["attempts"], line["message"]) == ("refused", [], "refused")
    assert entry.get("key") == (None if status == 401 else key_name)
    assert entry["error"] == {"code": line["code"], "message": line["error"]}
    assert_has_no_content(entry, line)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/complete", {"user": "bob"}),
        ("/v1/chat/completions", {"user": "bob"}),
        ("/v1/messages", {"metadata": {"user_id": "bob"}, "max_tokens": 5}),
        ("/v1/responses", {"safety_identifier": "bob", "input": "Hi", "messages": None}),
        ("/v1/embeddings", {"model": "demo/echo", "user": "bob", "input": "Hi", "messages": None}),
    ],
)
def test_user_comes_from_the_header_or_else_the_protocol_field(gateway, upstream, path, fields):
    body = {"model": upstream.add_script(COMPLETE_BODY).model, "messages": MESSAGES} | fields
    body = {name: value for name, value in body.items() if value is not None}
    headers = {"x-streamweir-user": "Zoë".encode(), "x-streamweir-tags": "b, a,"}

    plain, overridden = (
        fetch_entry(gateway, gateway.http.post(path, json=body, headers=WEB_HEADERS | extra))
        for extra in ({}, headers)
    )

    assert (plain["outcome"], plain["user"], plain["tags"]) == ("ok", "bob", [])
    assert (overridden["user"], overridden["tags"]) == ("Zoë", ["a", "b"])


def test_attribution_changes_nothing_that_the_provider_receives(gateway, upstream):
    script = upstream.add_script(COMPLETE_BODY)
    gateway.post(script.model, headers=WEB_HEADERS)
    gateway.post(
        script.model, headers=WEB_HEADERS | {"x-streamweir-tags": "t"}, user="ann", tags=["u"]
    )

    plain, attributed = script.requests
    assert (plain.raw_body, plain.headers) == (attributed.raw_body, attributed.headers)


def test_client_and_session_take_user_and_tags(gateway):
    with Client(gateway.url, api_key="secret-of-web") as client:
        client.complete("demo/echo", "Hi", user="cy", tags=["client"])
    options = {"model": "demo/echo", "user": "cy", "tags": ["session"]}
    session_id = gateway.http.post("/v1/sessions", json=options, headers=WEB_HEADERS).json()["id"]
    run = gateway.http.post(
        f"/v1/sessions/{session_id}/prompt", json={"prompt": "Hi"}, headers=WEB_HEADERS
    )

    assert parse_events(run.content)[-1]["type"] == "agent_end"
    entries = fetch_json(gateway, "requests", user="cy", limit=2)["data"]
    assert [entry["tags"] for entry in entries] == [["session"], ["client"]]


@pytest.mark.parametrize(
    "headers", [{"x-streamweir-user": "u" * 257}, {"x-streamweir-tags": "a," * 17}]
)
def test_oversized_attribution_header_is_rejected(gateway, headers):
    response = gateway.post("demo/echo", headers=WEB_HEADERS | headers)

    assert response.status_code == 400
    assert next(iter(headers)) in response.json()["error"]["message"]


def test_usage_statistics_and_filters_agree(gateway, upstream):
    model, headers = upstream.add_script(COMPLETE_BODY).model, build_auth_headers("reports")
    formula = '=HYPERLINK("x");@SUM(1)'
    gateway.post(model, headers=headers, user=formula, tags=["x", "xy"])
    gateway.post(model, headers=headers, user="dee", tags=["xy"])
    gateway.post(model, headers=headers)
    gateway.post(upstream.add_script(build_error_reply(400)).model, headers=headers)
    gateway.post("missing/model", headers=headers)

    def count_requests_by(dimension):
        report = fetch_json(gateway, "usage", groupBy=dimension, key="reports")
        GroupedUsageReport.model_validate(report)
        assert report["total"] == gateway.http.get("/v1/usage", headers=headers).json()["total"]
        return {row[dimension]: row["requests"] for row in report["data"]}

    def count_entries(**filters):
        return len(fetch_json(gateway, "requests", key="reports", **filters)["data"])

    assert count_requests_by("key") == {"reports": 3}
    assert count_requests_by("user") == {None: 1, formula: 1, "dee": 1}
    assert count_requests_by("tag") == {None: 1, "x": 1, "xy": 2}
    export = fetch_admin(gateway, "usage", groupBy="user", key="reports", format="csv").text
    users = {row["user"] for row in csv.DictReader(io.StringIO(export))}
    assert users == {"", "dee", "'=HYPERLINK(\"x\");'@SUM(1)"}
    assert [count_entries(outcome=name) for name in ("ok", "admitted", "refused")] == [3, 4, 1]
    assert [count_entries(tag="x"), count_entries(model=model), count_entries(status=404)] == [
        1,
        3,
        1,
    ]
    assert [count_entries(since="2001-01-01"), count_entries(until="2001-01-01T00:00Z")] == [5, 0]
    page = fetch_json(gateway, "requests", key="reports", limit=3)
    assert count_entries(cursor=page["nextCursor"]) == 2
    expected = {"requests": 4, "errors": 1, "refusals": 1, "cost": 0.3}
    for period in ("24h", "90d"):
        stats = fetch_json(gateway, "stats", period=period, key="reports")
        assert stats["total"].items() >= expected.items()
        groups = fetch_json(gateway, "stats", period=period, groupBy="key")["groups"]
        assert stats["total"] | {"name": "reports"} in groups
    metrics = gateway.http.get("/metrics", headers=headers).text
    assert "reports" in metrics
    assert "dee" not in metrics


@pytest.mark.parametrize(
    "target",
    [
        "usage?groupBy=colour",
        "usage?groupBy=day&cursor=x",
        "usage?user=%00",
        "requests?cursor=99999999999999999999",
        "requests?limit=0",
        "stats?key=a&groupBy=user",
    ],
)
def test_invalid_query_is_a_400(gateway, target):
    response = gateway.http.get(f"/admin/{target}", headers=build_auth_headers("admin"))

    assert response.status_code == 400


def test_admin_401_is_logged_only_if_a_key_was_sent(gateway):
    for headers, expected_status in (({}, 404), (build_auth_headers("unknown"), 200)):
        request_id = gateway.http.get("/admin/stats", headers=headers).headers["x-request-id"]

        assert fetch_admin(gateway, f"requests/{request_id}").status_code == expected_status


def test_flood_of_refusals_is_bounded_and_hides_no_request(start_gateway):
    gateway = start_gateway(CONFIG, STREAMWEIR_ADMIN_KEY=ADMIN_KEY)
    same_id, flood_size = {"x-request-id": "real"}, MAX_REFUSALS_PER_SOURCE + 50
    gateway.post("demo/echo", headers=WEB_HEADERS | same_id)
    started_at = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: gateway.http.get("/v1/usage", headers=same_id), range(flood_size)))
    assert time.monotonic() - started_at < 60, "the flood must fit in one window of the limiter"
    refused = gateway.post("demo/echo", headers=build_auth_headers("none"))

    page = fetch_json(gateway, "requests", status=401, limit=MAX_REFUSALS_PER_SOURCE)

    assert (len(page["data"]), page.get("nextCursor")) == (MAX_REFUSALS_PER_SOURCE, None)
    assert fetch_json(gateway, "requests/real")["outcome"] == "ok"
    assert fetch_entry(gateway, refused)["status"] == 403
    assert fetch_json(gateway, "stats")["total"]["refusals"] == flood_size + 1
    wait_until(lambda: read_log_entries(gateway, message="refusals omitted"))
    assert len(read_log_entries(gateway, code="authentication")) == MAX_REFUSALS_PER_SOURCE


def test_ungrouped_usage_without_requests_is_zero(gateway):
    report = fetch_json(gateway, "usage", groupBy="", user="unknown")

    assert [row["requests"] for row in report["data"]] == [report["total"]["requests"]] == [0]
