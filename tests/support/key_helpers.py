"""Keys, priced responses and concurrent requests."""

import asyncio
import hashlib
import json
import threading
from collections import Counter
from contextlib import contextmanager

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tests.support.response_builders import TextSpec, UsageSpec, build_frames, build_stream_body
from tests.support.server import build_request, iter_frames, read_until
from tests.support.upstream import HANG, Reply

API = "anthropic-messages"
# A token costs $0.00001 as input and $0.001 as output.
PRICES_TOML = f'[prices."{API}/*"]\ninput = 10\noutput = 1000\n'
COMPLETE_BODY = build_stream_body(API, TextSpec("Hi."), counts=UsageSpec(input=100, output=99))
RESPONSE_COST = 0.1
HANGING_REPLY = Reply(*build_frames(API, TextSpec("Hi, and"))[:3], HANG)


def build_key_toml(name, **fields):
    digest = hashlib.sha256(f"secret-of-{name}".encode()).hexdigest()
    lines = "".join(f"{field} = {json.dumps(value)}\n" for field, value in fields.items())
    return f'[keys.{name}]\nsha256 = "{digest}"\n{lines}'


def build_auth_headers(name):
    return {"authorization": f"Bearer secret-of-{name}"}


def get_status_and_error_code(response):
    return response.status_code, response.json()["error"]["code"]


def fetch_usage_report(gateway, name, **query):
    response = gateway.http.get("/v1/usage", headers=build_auth_headers(name), params=query)
    assert response.status_code == 200, response.text
    return response.json()


@contextmanager
def hold_stream_open(gateway, model, name, **fields):
    """Holds a stream open after its first delta, and yields its id."""
    with gateway.open_stream(model, build_auth_headers(name), **fields) as response:
        assert response.status_code == 200, response.read()
        frame_iterator = iter_frames(response)
        yield read_until(frame_iterator, "text_delta")[0][1]["id"]


def send_concurrent_requests(gateways, upstream, name, size=200, reply=(COMPLETE_BODY,), **fields):
    """Count each status. No response ends until every request has been admitted or rejected."""
    release = threading.Event()
    model = upstream.add_script(Reply(release, *reply)).model

    async def send_request(http, url, statuses):
        body = build_request(model, **fields)
        async with http.stream("POST", f"{url}/v1/stream", json=body) as response:
            statuses.append(response.status_code)
            if len(statuses) == size:
                release.set()
            await response.aread()

    async def send_all():
        statuses, limits = [], httpx2.Limits(max_connections=None)
        options = {
            "headers": build_auth_headers(name),
            "limits": limits,
            "timeout": 60,
            "trust_env": False,
        }
        async with httpx2.AsyncClient(**options) as http:
            urls = (gateways[index % len(gateways)].url for index in range(size))
            await asyncio.gather(*(send_request(http, url, statuses) for url in urls))
        return Counter(statuses)

    return asyncio.run(send_all())


def fetch_metric_samples(gateway, name, headers=None, **labels):
    """The samples of one metric that have these labels. Each scrape is a new connection."""
    response = gateway.http.get("/metrics", headers={"connection": "close", **(headers or {})})
    families = text_string_to_metric_families(response.raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    return [
        sample
        for sample in samples
        if sample.name == f"streamweir_{name}" and labels.items() <= sample.labels.items()
    ]


def fetch_metric_total(gateway, name, headers=None, **labels):
    return sum(sample.value for sample in fetch_metric_samples(gateway, name, headers, **labels))


def read_log_entries(gateway, **fields):
    lines = (json.loads(line) for line in gateway.output.split("\n")[:-1] if line.startswith("{"))
    return [entry for entry in lines if fields.items() <= entry.items()]
