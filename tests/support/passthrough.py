"""Requests to the two routes that have passthrough, and providers that take it."""

import json
from dataclasses import dataclass

from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.upstream import Reply

ANTHROPIC, RESPONSES = "anthropic-messages", "openai-responses"


@dataclass(frozen=True)
class Route:
    api: str
    path: str
    # The name of the provider that takes passthrough. `{provider}-2` is another account.
    provider: str
    conversation_field: str
    default_fields: dict
    request_id_header: str

    def build_body(self, model, **fields):
        return {"model": model, "stream": True, **self.default_fields, **fields}

    def post(self, gateway, model, headers=None, path="", **fields):
        body = self.build_body(model, **fields)
        return gateway.http.post(self.path + path, json=body, headers=headers)

    def add_script(self, upstream, *replies, name=None):
        """Returns the script, and its model at the passthrough provider."""
        replies = replies or [build_stream_body(self.api, TextSpec("Hi"))]
        script = upstream.add_script(*replies, api=self.api, name=name)
        return script, f"{self.provider}/{script.name}"


MESSAGES_ROUTE = Route(
    ANTHROPIC,
    "/v1/messages",
    "anthropic",
    "messages",
    {"max_tokens": 4096, "messages": [{"role": "user", "content": "Hello."}]},
    "request-id",
)
RESPONSES_ROUTE = Route(
    RESPONSES, "/v1/responses", "openai", "input", {"input": "Hello."}, "x-request-id"
)
ROUTES = {"messages": MESSAGES_ROUTE, "responses": RESPONSES_ROUTE}


def build_vendor_providers_toml(upstream):
    return "".join(
        f'[providers.{host}{suffix}]\nhost = "{host}"\nbase_url = "{upstream.url}{path}"\n'
        'api_key_env = "UPSTREAM_KEY"\n'
        for host, path in (("anthropic", ""), ("openai", "/v1"))
        for suffix in ("", "-2")
    )


def build_json_reply(body, *steps_before, **headers):
    headers = {"content-type": "application/json", **headers}
    return Reply(*steps_before, json.dumps(body).encode(), headers=headers)


def build_unstreamed_body(api, **fields):
    usage = {"input_tokens": 100, "output_tokens": 99}
    if api == ANTHROPIC:
        content = [{"type": "text", "text": "Hi"}, {"type": "hologram", "frames": [1.5]}]
        body = {"type": "message", "content": content, "stop_reason": "end_turn"}
    else:
        item = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
        body = {"object": "response", "status": "completed", "output": [item, {"type": "hologram"}]}
    return {"id": "id_1", **body, "usage": usage, **fields}


def parse_named_events(body):
    """Returns each SSE frame's data, after checking that its name is the data's type."""
    events = []
    for frame in body.decode().split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in frame.split("\n"))
        if "data" in fields:
            events.append(json.loads(fields["data"]))
            assert fields["event"] == events[-1]["type"]
    return events


def get_warnings(response):
    assert response.status_code == 200, response.text
    events = parse_named_events(response.content)
    return [
        warning for event in events for warning in event.get("response", event).get("warnings", ())
    ]
