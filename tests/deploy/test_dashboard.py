import json
import re

import promql_parser
import pytest
from prometheus_client.parser import text_string_to_metric_families

from streamweir.settings.accounting import hash_key
from tests.support.deployment_files import DEPLOY_DIRECTORY
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.upstream import APIS, build_error_reply

DASHBOARD = json.loads((DEPLOY_DIRECTORY / "grafana-dashboard.json").read_bytes())
TARGETS = {
    f"{panel['title']} {target['refId']}": target
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
CONFIG = f"""
[keys.web]
sha256 = "{hash_key(b"web")}"
requests_per_minute = 2
[prices."{APIS[0]}/*"]
input = 1
output = 1
"""


@pytest.fixture(scope="module")
def exported_labels(start_module_gateway, upstream):
    """The labels of each series after a retry, a success, a failure and a rejection."""
    gateway, headers = start_module_gateway(CONFIG), {"x-api-key": "web"}
    retried = upstream.add_script(
        build_error_reply(500), build_stream_body(APIS[0], TextSpec("Hello"))
    )
    for model in (retried.model, "demo/fail", "demo/echo"):
        gateway.post(model, headers=headers)
    families = text_string_to_metric_families(gateway.http.get("/metrics", headers=headers).text)
    # Prometheus adds `instance` itself.
    return {
        sample.name: {"instance", *sample.labels}
        for family in families
        for sample in family.samples
    }


@pytest.mark.parametrize("name", TARGETS)
def test_each_query_parses_and_uses_only_series_and_labels_that_are_exported(exported_labels, name):
    query, legend = TARGETS[name]["expr"], TARGETS[name].get("legendFormat", "")
    promql_parser.parse(re.sub(r"\$__\w+", "5m", query))

    (series,) = set(re.findall(r"\w+_\w+(?=[{\[)])", query))
    grouped_labels = {
        label for group in re.findall(r"by \((.*?)\)", query) for label in group.split(", ")
    }
    assert grouped_labels | set(re.findall(r'(\w+)=~?"', query)) <= exported_labels[series]
    assert set(re.findall(r"\{\{(\w+)\}\}", legend)) <= grouped_labels
