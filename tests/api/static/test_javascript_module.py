"""Runs the `.test.mjs` files in Node, against the bundled module that a gateway serves."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest

from tests.support.markdown_examples import read_examples
from tests.support.response_builders import TextSpec, build_frames
from tests.support.server import build_clean_environment
from tests.support.services import require_executable
from tests.support.upstream import Reply

TEST_DIRECTORY = Path(__file__).parent
ROOT = TEST_DIRECTORY.parents[2]
KEY = "a-key-for-the-javascript-tests"


@pytest.fixture(scope="module")
def keyed_gateway(start_module_gateway):
    return start_module_gateway("[timeouts]\nping = 0.1", STREAMWEIR_API_KEY=KEY)


@pytest.fixture(scope="module")
def run_node(keyed_gateway, upstream, tmp_path_factory):
    home = tmp_path_factory.mktemp("node")
    module = home / "streamweir.mjs"
    module.write_bytes(keyed_gateway.http.get("/streamweir.js").content)
    delayed_script = upstream.add_script(
        Reply(2.5, *build_frames("anthropic-messages", TextSpec("Late.")))
    )
    environment = build_clean_environment(
        home,
        STREAMWEIR_MODULE=module.as_uri(),
        STREAMWEIR_URL=keyed_gateway.url,
        STREAMWEIR_API_KEY=KEY,
        DELAYED_MODEL=delayed_script.model,
    )

    def run(*arguments):
        command = [require_executable("node", "nodejs"), *arguments]
        result = subprocess.run(
            command, cwd=home, env=environment, capture_output=True, text=True, timeout=180
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize(
    "file", sorted(TEST_DIRECTORY.glob("*.test.mjs")), ids=lambda file: file.name
)
def test_node_test_file_passes(run_node, file):
    assert re.search(
        r"^# pass [1-9]", run_node("--test", "--test-reporter=tap", file), re.MULTILINE
    )


def test_type_declarations_are_up_to_date(keyed_gateway):
    generated = runpy.run_path(ROOT / "openapi/typescript.py")["render_declarations"]()
    served = keyed_gateway.http.get("/streamweir.d.ts").text
    assert served == generated, "Run: python openapi/typescript.py"


def test_type_declarations_match_module_exports(keyed_gateway, run_node):
    script = "console.log(...Object.keys(await import('./streamweir.mjs')))"
    declared = re.findall(
        r"^export class (\w+)", keyed_gateway.http.get("/streamweir.d.ts").text, re.M
    )
    assert run_node("--input-type=module", "-e", script).split() == sorted(declared)


def test_documented_examples_run(keyed_gateway, run_node):
    examples = read_examples("docs/reference/javascript.md", "js")
    script = "".join(example.get_code_for(keyed_gateway.url) for example in examples)
    assert "The tool answered: 12:00" in run_node("--input-type=module", "-e", script)
