"""Search steps, numbered sources and files in `streamweir chat`."""

import base64

import pytest

from streamweir.cli.chat.files import save_file
from streamweir.cli.chat.sources import format_tool_call
from streamweir.stream import File, ProviderToolCall
from tests.support.anthropic_blocks import (
    build_response_body,
    build_search_blocks,
    build_text_block,
)
from tests.support.server import run_command

DATA = base64.b64encode(b"new").decode()


@pytest.fixture
def run_chat(retrying_gateway, tmp_path):
    return lambda *arguments: run_command(
        tmp_path, "chat", "--url", retrying_gateway.url, *arguments, stdin=""
    )


def test_sources_are_numbered_and_inert(run_chat, upstream):
    first = ("https://example.com/a\x1b[2J", "First\n[9] forged\x9b")
    second = ("file:///etc/passwd", "Second")
    script = upstream.add_script(
        build_response_body(
            *build_search_blocks("a\x1b]0;title\x07\nweir", first, second),
            build_text_block("One", first),
            build_text_block(", two", second, first),
        )
    )
    result = run_chat("-m", script.model, "--search", "Go.")
    assert result.stdout == (
        "One[1], two[1][2]\n\nSources:\n[1] First [9] forged https://example.com/a[2J\n[2] Second\n"
    )
    assert result.stderr == "Web search: a]0;title weir\n  2 sources\n"
    assert [tool["name"] for tool in script.requests[0].body["tools"]] == ["web_search"]


@pytest.mark.parametrize("other_arguments", [{}, {"query": "潮; tide"}])
def test_search_with_several_queries_lists_them(other_arguments):
    arguments = {"queries": ["潮", "tide"], **other_arguments}
    call = ProviderToolCall(id="1", name="webSearch", arguments=arguments)
    assert format_tool_call(call) == "Web search: 潮; tide"


def test_image_is_saved_in_the_output_directory(run_chat, tmp_path):
    result = run_chat("-m", "demo/image", "--images", "--output-directory", "out", "Go.")
    assert result.stderr == "Saved out/streamweir-file.png\n"
    assert (tmp_path / "out/streamweir-file.png").read_bytes().startswith(b"\x89PNG")


def test_recover_continues_a_failed_response(run_chat):
    result = run_chat("-m", "demo/fail", "--recover", "Go.")
    assert (result.returncode, result.stdout.endswith("has now finished.\n")) == (0, True)


def test_existing_file_and_link_are_never_written(tmp_path):
    (tmp_path / "streamweir-plot.png").write_bytes(b"old")
    (tmp_path / "streamweir-plot-2.png").symlink_to(tmp_path / "link-target")
    save_file(File(mime_type="image/png", name="plot.png", data=DATA), tmp_path)
    contents = {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.exists()}
    assert contents == {"streamweir-plot.png": b"old", "streamweir-plot-3.png": b"new"}


@pytest.mark.parametrize("name", ["../../up.py", "/absolute", "..", "a\\b\x00\x1b", "堰" * 300])
def test_provider_name_cannot_choose_the_path(tmp_path, name):
    save_file(File(mime_type="text/plain", name=name, data=DATA), tmp_path / "out")
    [path] = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert (path.parent.name, path.name.startswith("streamweir-")) == ("out", True)


def test_file_without_valid_data_is_reported_and_not_saved(tmp_path):
    assert "not base64" in save_file(File(mime_type="image/png", data="A"), tmp_path)
    assert "file_1" in save_file(File(mime_type="image/png", file_id="file_1"), tmp_path)
    assert not list(tmp_path.iterdir())
