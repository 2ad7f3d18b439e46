"""`GET /v1/models/{model}`, whose name may be a full id, an alias or a provider's own id."""

import pytest

from tests.support.upstream import build_error_reply, wait_until


@pytest.fixture(scope="module")
def gateway(start_module_gateway, upstream):
    config = '[models.smart]\ntargets = ["demo/echo"]\n'
    for provider, model_id in (("aggregator", "vendor/small"), ("vendor", "small")):
        path = f"/lookup-{provider}"
        model_list = build_error_reply(200, {"data": [{"id": model_id}]})
        upstream.add_script(model_list, name=f"{path}/models")
        config += (
            f'[providers.{provider}]\napi = "openai-chat"\nbase_url = "{upstream.url}{path}"\n'
        )
    gateway = start_module_gateway(config)
    expected_ids = {"aggregator/vendor/small", "vendor/small"}
    wait_until(
        lambda: (
            expected_ids <= {item["id"] for item in gateway.http.get("/v1/models").json()["data"]}
        )
    )
    return gateway


@pytest.mark.parametrize(
    ("name", "expected_id"),
    [("smart", "smart"), ("small", "vendor/small"), ("vendor/small", "vendor/small")],
)
def test_full_id_takes_precedence_over_a_providers_own_id(gateway, name, expected_id):
    assert gateway.http.get(f"/v1/models/{name}").json()["id"] == expected_id


@pytest.mark.parametrize("version", ["v1", "v1beta"])
def test_empty_name_matches_no_alias(gateway, version):
    assert gateway.http.get(f"/{version}/models/").status_code == 404
