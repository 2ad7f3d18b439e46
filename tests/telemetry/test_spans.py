"""Spans as a collector receives them."""

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.key_helpers import PRICES_TOML
from tests.support.response_builders import ToolCallSpec, build_stream_body, encode_named_frame
from tests.support.upstream import Reply, build_error_reply

ANTHROPIC, CHAT = "anthropic-messages", "openai-chat"
# By provider name: its settings and its expected `gen_ai.provider.name`.
PROVIDERS = {
    "mistral": ("", "mistral"),
    "europe": ('host = "mistral"', "mistral"),
    "google": ('host = "gemini"', "gcp.gemini"),
    "grok": ('host = "xai"', "x_ai"),
    "claude": ('host = "anthropic"', "anthropic"),
    "local": ('host = "vllm"', "vllm"),
    "custom": (f'api = "{CHAT}"', "custom"),
    "amazon": ('cloud = "bedrock"\nregion = "us-east-1"', "aws.bedrock"),
    "microsoft": ('cloud = "azure"', "azure.ai.openai"),
    "cloud": ('cloud = "vertex"\nregion = "global"\nproject = "p"', "gcp.vertex_ai"),
}


def read_attributes(item):
    return {
        attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value"))
        for attribute in item.attributes
    }


@pytest.fixture
def start_traced_gateway(start_gateway, upstream):
    """Returns a gateway, and a function that stops it and returns its spans."""

    def start(config):
        exports = upstream.add_script(b"", name="/v1/traces").requests
        gateway = start_gateway(config, OTEL_EXPORTER_OTLP_ENDPOINT=upstream.url)

        def collect_spans():
            gateway.stop()
            batches = (
                ExportTraceServiceRequest.FromString(request.raw_body) for request in exports
            )
            return [
                span for batch in batches for span in batch.resource_spans[0].scope_spans[0].spans
            ]

        return gateway, collect_spans

    return start


def test_one_span_covers_all_attempts(start_traced_gateway, upstream):
    gateway, collect_spans = start_traced_gateway("retry.base_delay = 0\n" + PRICES_TOML)
    usage = {"input_tokens": 5, "output_tokens": 1, "cache_creation_input_tokens": 70}
    billed_failure = Reply(
        encode_named_frame("message_start", message={"id": "msg_1", "usage": usage}),
        encode_named_frame("error", error={"type": "overloaded_error", "message": "Overloaded"}),
    )
    script = upstream.add_script(
        build_error_reply(529),
        billed_failure,
        build_stream_body(ANTHROPIC, ToolCallSpec("f", "{}")),
    )

    gateway.fetch_events(script.model)

    [span] = collect_spans()
    attributes = read_attributes(span)
    assert (span.status.code, attributes["streamweir.attempt"]) == (0, 3)
    assert attributes["gen_ai.usage.cache_write.input_tokens"] == 70
    assert attributes["gen_ai.usage.input_tokens"] == 5 + 70 + 12
    assert attributes["gen_ai.response.finish_reasons"].values[0].string_value == "tool_call"
    assert attributes["server.port"] == upstream.server_port
    assert not attributes.keys() & {"error.type", "gen_ai.usage.cache_creation.input_tokens"}
    assert [read_attributes(event)["error.type"] for event in span.events] == ["overloaded"] * 2
    assert span.start_time_unix_nano < span.events[0].time_unix_nano < span.end_time_unix_nano


def test_the_provider_name_comes_from_the_host_or_cloud(start_traced_gateway, upstream):
    tables = (
        f'[providers.{name}]\n{settings}\nbase_url = "{upstream.url}/v1"\n'
        'api_key_env = "UPSTREAM_KEY"\n'
        for name, (settings, _) in PROVIDERS.items()
    )
    gateway, collect_spans = start_traced_gateway("retry.max_attempts = 1\n" + "".join(tables))

    for name in PROVIDERS:
        gateway.fetch_events(f"{name}/unscripted")

    spans = collect_spans()
    provider_names = [read_attributes(span)["gen_ai.provider.name"] for span in spans]
    assert provider_names == [expected for _, expected in PROVIDERS.values()]
    assert {(span.status.code, read_attributes(span)["error.type"]) for span in spans} == {
        (2, "not_found")
    }
