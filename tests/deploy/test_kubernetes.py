import tomllib

import pytest
import yaml
from kubernetes_validate import validate

from streamweir.settings import Settings
from tests.support.deployment_files import (
    DEPLOY_DIRECTORY,
    SHUTDOWN_MARGIN_SECONDS,
    read_image_settings,
)

KUBERNETES_DIRECTORY = DEPLOY_DIRECTORY / "kubernetes"
KUSTOMIZATION = yaml.safe_load((KUBERNETES_DIRECTORY / "kustomization.yaml").read_bytes())
MANIFESTS = {
    name: yaml.safe_load((KUBERNETES_DIRECTORY / name).read_bytes())
    for name in KUSTOMIZATION["resources"]
}
TEMPLATE = MANIFESTS["deployment.yaml"]["spec"]["template"]
POD = TEMPLATE["spec"]
(CONTAINER,) = POD["containers"]


@pytest.mark.parametrize("name", MANIFESTS)
def test_each_manifest_matches_its_schema_and_selects_the_pods(name):
    validate(MANIFESTS[name], "1.34", strict=True)

    selector = MANIFESTS[name]["spec"]["selector"]
    assert selector.get("matchLabels", selector) == TEMPLATE["metadata"]["labels"]


def test_the_grace_period_covers_the_pause_and_the_drain():
    settings = Settings.model_validate(
        tomllib.loads((KUBERNETES_DIRECTORY / "settings.toml").read_text())
    )
    _, pre_stop_seconds = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]

    required_seconds = int(pre_stop_seconds) + settings.timeouts.drain + SHUTDOWN_MARGIN_SECONDS
    assert POD["terminationGracePeriodSeconds"] >= required_seconds


def test_the_probes_reach_the_images_port_and_need_no_key(start_gateway):
    gateway = start_gateway(STREAMWEIR_API_KEY="a-key")
    ports = {port["name"]: str(port["containerPort"]) for port in CONTAINER["ports"]}

    assert POD["enableServiceLinks"] is False
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        probe = CONTAINER[kind]["httpGet"]
        assert ports[probe["port"]] == read_image_settings()["ENV"]["STREAMWEIR_PORT"]
        assert gateway.http.get(probe["path"], headers={"host": "10.1.2.3"}).status_code == 200
