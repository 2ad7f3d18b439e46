"""Runs the Dockerfile's commands in a clean directory as a non-root user."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx2
import pytest

from tests.support.deployment_files import ROOT, parse_dockerfile_stages, read_image_settings
from tests.support.server import build_request, find_free_port, is_listening, parse_events
from tests.support.upstream import wait_until

IMAGE = read_image_settings()
USER = "nobody" if os.geteuid() == 0 else None
# Root's Python may be in a directory that other users cannot access.
PYTHON = os.environ.get("IMAGE_PYTHON", "/usr/bin/python3" if USER else sys.executable)

needs_install = pytest.mark.skipif(
    not os.environ.get("CI"), reason="it downloads every dependency: set CI=true"
)


class Image:
    """The image's files under one directory, to which its absolute paths are relocated."""

    def __init__(self, root):
        self.root = Path(root)
        if USER:
            shutil.chown(root, USER)
        self._path = f"{root}/python/bin:/usr/bin:/bin"
        self.run(PYTHON, "-m", "venv", "python")
        self.run("mkdir", "-p", self.relocate_paths("/src"), self.relocate_paths(IMAGE["WORKDIR"]))

    def relocate_paths(self, text):
        return re.sub(r"(?<![\w/])/(?=src|opt|var)", f"{self.root}/", text)

    def run(self, *command, cwd=None, **variables):
        variables = {"PATH": self._path, "HOME": str(self.root), **variables}
        subprocess.run(command, cwd=cwd or self.root, env=variables, user=USER, check=True)

    def build(self):
        source = Path(self.relocate_paths("/src"))
        # The package index configuration of this machine.
        pip_variables = {
            name: value for name, value in os.environ.items() if name.startswith("PIP_")
        }
        for instruction, arguments in parse_dockerfile_stages()[0]:
            if instruction == "COPY":
                *names, target = arguments.split()
                subprocess.run(["cp", "-R", *names, source / target], cwd=ROOT, check=True)
            elif instruction == "RUN":
                self.run("sh", "-c", self.relocate_paths(arguments), cwd=source, **pip_variables)
        # The last stage contains only the installed package, not the source.
        shutil.rmtree(source)

    def start(self, command, **variables):
        image_variables = {name: self.relocate_paths(value) for name, value in IMAGE["ENV"].items()}
        image_variables["PATH"] = image_variables["PATH"].replace("$PATH", self._path)
        return subprocess.Popen(
            command,
            cwd=self.relocate_paths(IMAGE["WORKDIR"]),
            env=image_variables | variables,
            user=USER,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def serve(self, **variables):
        return self.start(json.loads(IMAGE["ENTRYPOINT"]) + json.loads(IMAGE["CMD"]), **variables)

    def is_healthy(self, **variables):
        check = self.start(json.loads(IMAGE["HEALTHCHECK"].partition(" CMD ")[2]), **variables)
        check.communicate(timeout=60)
        return check.returncode == 0


@pytest.fixture(scope="module")
def image():
    # Outside pytest's directory, which only its owner can access.
    with tempfile.TemporaryDirectory() as root:
        built_image = Image(root)
        built_image.build()
        yield built_image


@needs_install
def test_image_serves_without_the_source_and_exits_cleanly(image):
    port, key = find_free_port(), "a-key"
    variables = {"STREAMWEIR_HOST": "127.0.0.1", "STREAMWEIR_PORT": str(port)}
    assert not image.is_healthy(**variables)

    gateway = image.serve(STREAMWEIR_API_KEY=key, **variables)
    try:
        wait_until(lambda: gateway.poll() is not None or is_listening(port), 90)
        assert image.is_healthy(**variables)
        with httpx2.Client(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60
        ) as client:
            assert client.get("/v1/models").status_code == 401
            client.headers["x-api-key"] = key
            response = client.post("/v1/stream", json=build_request("demo/echo"))
            assert parse_events(response.content)[-1]["type"] == "done"
            for path in ("/", "/streamweir.js", "/openapi.json", "/docs/swagger-ui.css"):
                assert client.get(path).status_code == 200, path
            assert client.get("/v1/usage").json()["total"]["requests"] == 1
    finally:
        gateway.terminate()
        print(gateway.communicate(timeout=60)[0])

    assert gateway.returncode == 0
    assert Path(image.relocate_paths(IMAGE["WORKDIR"]), "streamweir.db").is_file()


@needs_install
def test_image_without_an_api_key_exits_and_names_the_variable(image):
    gateway = image.serve()
    try:
        output, _ = gateway.communicate(timeout=60)
    finally:
        gateway.kill()

    assert gateway.returncode != 0
    assert "STREAMWEIR_API_KEY" in output


@needs_install
def test_all_installed_dependencies_are_pinned(image):
    def normalize_name(name):
        return re.sub(r"[-_.]+", "-", name).lower()

    pins = re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    directories = Path(image.relocate_paths("/opt")).glob("*/lib/*/site-packages/*.dist-info")
    installed = [directory.stem.split("-") for directory in directories]

    pinned = {(normalize_name(name), version) for name, version in pins}
    unpinned = [
        name for name, version in installed if (normalize_name(name), version) not in pinned
    ]
    assert unpinned == ["streamweir"]


def test_build_context_contains_exactly_the_copied_files():
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    copies = [
        arguments.split()[:-1] for name, arguments in parse_dockerfile_stages()[0] if name == "COPY"
    ]

    assert "*" in rules
    assert {rule[1:] for rule in rules if rule[0] == "!"} == {
        name for names in copies for name in names
    }
