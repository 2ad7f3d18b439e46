"""The Compose files, as `docker compose config` resolves them. That needs no Docker engine."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support.deployment_files import (
    DEPLOY_DIRECTORY,
    DRAIN_TIMEOUT_SECONDS,
    ROOT,
    SHUTDOWN_MARGIN_SECONDS,
    read_image_settings,
)
from tests.support.services import require_executable

API_KEY_LINE = "STREAMWEIR_API_KEY=a-key\n"
SCALED_LINE = "COMPOSE_FILE=compose.yaml:deploy/compose.scaled.yaml\n"


@pytest.fixture
def project_directory(tmp_path):
    shutil.copy(ROOT / "compose.yaml", tmp_path)
    shutil.copytree(DEPLOY_DIRECTORY, tmp_path / "deploy")
    return tmp_path


def run_compose_config(project_directory, dotenv=None):
    if dotenv is not None:
        (project_directory / ".env").write_text(dotenv)
    plugins = ["/usr/libexec/docker/cli-plugins", "/usr/local/lib/docker/cli-plugins"]
    command = [
        require_executable("docker-compose", directories=plugins),
        "config",
        "--format",
        "json",
    ]
    variables = {"PATH": os.environ["PATH"], "HOME": str(project_directory)}
    return subprocess.run(
        command, cwd=project_directory, env=variables, capture_output=True, text=True
    )


def resolve_project(project_directory, dotenv=None):
    result = run_compose_config(project_directory, dotenv)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def list_published_ports(project):
    return [
        (name, port["host_ip"], port["published"], port["target"])
        for name, service in project["services"].items()
        for port in service.get("ports", ())
    ]


@pytest.mark.parametrize(
    ("dotenv", "secret"),
    [
        (None, "STREAMWEIR_API_KEY"),
        ((ROOT / ".env.example").read_text(), "STREAMWEIR_API_KEY"),
        ("OPENAI_API_KEY=a-last-line-with-no-end", "STREAMWEIR_API_KEY"),
        (API_KEY_LINE + SCALED_LINE, "PGPASSWORD"),
    ],
    ids=["no file", "the example", "an unfinished line", "scaled"],
)
def test_missing_secret_error_contains_a_command_that_creates_it(project_directory, dotenv, secret):
    result = run_compose_config(project_directory, dotenv)
    assert result.returncode != 0

    subprocess.run(
        re.search("start again: (.*)", result.stderr)[1], shell=True, cwd=project_directory
    )

    variables = resolve_project(project_directory)["services"]["gateway"]["environment"]
    assert re.fullmatch("[0-9a-f]{48}", variables[secret])


def test_one_gateway_is_published_on_loopback_with_its_data_on_a_volume(project_directory):
    project = resolve_project(
        project_directory, f"{API_KEY_LINE}ANTHROPIC_API_KEY=fake\nSTREAMWEIR_PORT=9000"
    )
    gateway = project["services"]["gateway"]

    assert list_published_ports(project) == [("gateway", "127.0.0.1", "9000", 8000)]
    assert gateway["environment"]["STREAMWEIR_PORT"] == "8000"
    assert gateway["environment"]["ANTHROPIC_API_KEY"] == "fake"
    assert [volume["target"] for volume in gateway["volumes"]] == [read_image_settings()["WORKDIR"]]
    assert (
        int(gateway["stop_grace_period"].removesuffix("s"))
        >= DRAIN_TIMEOUT_SECONDS + SHUTDOWN_MARGIN_SECONDS
    )
    host = gateway["extra_hosts"][0].removesuffix("=host-gateway")
    assert gateway["environment"]["OLLAMA_BASE_URL"] == f"http://{host}:11434"


def test_gateway_reads_the_configured_settings_file(project_directory):
    default, named = (
        resolve_project(project_directory, API_KEY_LINE),
        resolve_project(project_directory, f"{API_KEY_LINE}STREAMWEIR_CONFIG=mine.toml"),
    )
    gateway = named["services"]["gateway"]

    assert default["configs"]["settings"]["file"] == str(
        project_directory / "deploy" / "defaults.toml"
    )
    assert named["configs"]["settings"]["file"] == str(project_directory / "mine.toml")
    assert gateway["environment"]["STREAMWEIR_CONFIG"] == gateway["configs"][0]["target"]


def test_scaled_project_publishes_only_the_proxy_and_references_existing_services(
    project_directory,
):
    project = resolve_project(
        project_directory, f"{API_KEY_LINE}{SCALED_LINE}POSTGRES_PASSWORD='p@ss/w:rd'"
    )
    services = project["services"]
    variables = services["gateway"]["environment"]

    assert list_published_ports(project) == [("proxy", "127.0.0.1", "8000", 8000)]
    assert services["gateway"]["deploy"]["replicas"] > 1
    assert variables["PGPASSWORD"] == services["postgres"]["environment"]["POSTGRES_PASSWORD"]
    assert services["proxy"]["volumes"][0]["source"] == str(
        project_directory / "deploy" / "nginx.conf"
    )
    for name in ("STREAMWEIR_VALKEY_URL", "STREAMWEIR_DATABASE_URL"):
        host = re.search(r"//(?:\w+@)?(\w+)", variables[name])[1]
        assert services[host]["networks"].keys() <= services["gateway"]["networks"].keys()


def test_env_example_starts_a_gateway_unchanged(start_gateway, tmp_path):
    shutil.copy(ROOT / ".env.example", tmp_path / ".env")

    assert start_gateway(home=tmp_path).fetch_events("demo/echo")[-1]["type"] == "done"
