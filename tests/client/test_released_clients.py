"""The released clients, which know no provider blocks, still read streams that have them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import build_clean_environment
from tests.support.services import require_executable

RELEASED_COMMIT = "18bac64"
MODELS = ("demo/search", "demo/image")
PYTHON_READER = """
import json, os, sys
import streamweir.client

assert streamweir.client.__file__.startswith(os.getcwd())
with streamweir.client.Client(sys.argv[1]) as client:
    for model in sys.argv[2:]:
        with client.stream(model, "Go.") as stream:
            text = "".join(stream.texts())
            print(json.dumps([text, stream.result().stop_reason]))
"""
JAVASCRIPT_READER = """
import { Client } from "./streamweir/api/static/streamweir.js";

const [url, ...models] = process.argv.slice(1);
for (const model of models) {
  const stream = new Client({ url }).stream({ model, prompt: "Go." });
  for await (const event of stream) stream.snapshot();
  const text = stream.snapshot().blocks.map((block) => block.text ?? "").join("");
  console.log(JSON.stringify([text, (await stream.result()).stopReason]));
}
"""


@pytest.fixture(scope="module")
def released_directory(tmp_path_factory):
    command = [require_executable("git"), "archive", f"{RELEASED_COMMIT}:app", "streamweir"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASED_COMMIT}")
    directory = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x"], cwd=directory, input=archive.stdout, check=True)
    return directory


@pytest.mark.parametrize("language", ["python", "javascript"])
def test_released_client_reads_the_text(gateway, released_directory, language):
    command = [sys.executable, "-c", PYTHON_READER]
    if language == "javascript":
        command = [require_executable("node"), "--input-type=module", "-e", JAVASCRIPT_READER]

    result = subprocess.run(
        [*command, gateway.url, *MODELS],
        cwd=released_directory,
        env=build_clean_environment(released_directory),
        capture_output=True,
        text=True,
        timeout=60,
    )

    assert result.returncode == 0, result.stderr
    messages = [gateway.post(model, "/v1/complete", prompt="Go.").json() for model in MODELS]
    assert list(map(json.loads, result.stdout.splitlines())) == [
        ["".join(block.get("text", "") for block in message["content"]), "stop"]
        for message in messages
    ]
