"""Provider tools, citations and files through the blocking, async and in-process clients."""

import asyncio

from streamweir import open_runtime
from streamweir.stream import ProviderTool
from tests.support.anthropic_blocks import build_image_block, build_response_body
from tests.support.isolated_config import build_isolated_config


def test_partial_message_has_provider_blocks_and_citations(client):
    with client.stream(
        "demo/search", "Go.", provider_tools=[ProviderTool(type="webSearch")]
    ) as stream:
        partial_messages = [stream.message for event in stream if event.type == "text_end"]
    message = stream.result()
    assert len(message.citations) == 2
    assert partial_messages[-1].content == message.content
    assert partial_messages[-1].citations == message.citations


def test_in_process_stream_is_continued(tmp_path):
    config = build_isolated_config(tmp_path, "[retry]\nbase_delay = 0.01")

    async def fetch_message():
        async with open_runtime(config=config) as runtime:
            return await runtime.stream("demo/overload", "Go.", recovery="continue").result()

    message = asyncio.run(fetch_message())
    assert (message.stop_reason, [join.model for join in message.joins]) == ("stop", ["overload"])


def test_session_runs_only_the_call_that_replaced_a_cut_one(create_client, retrying_gateway):
    client, queries = create_client(retrying_gateway.url), []

    def lookup(query: str) -> str:
        queries.append(query)
        return "found"

    session = client.create_session("demo/cut-call", tools=[lookup], recovery="continue")
    assert (session.ask("Oslo"), queries) == ("The tool answered: found", ["Oslo"])


def test_file_of_20_megabytes_is_read(client, upstream):
    data = "A" * (20 * 2**20 // 3 * 4)
    script = upstream.add_script(build_response_body(build_image_block("image/png", data)))
    [file] = client.complete(script.model, "Draw.").content
    assert (file.type, len(file.data)) == ("file", len(data))
