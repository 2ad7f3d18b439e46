"""The adapter registry, and the defaults that a new adapter inherits."""

from typing import get_args

import pytest

from streamweir.common.errors import UnsupportedRequestError
from streamweir.providers.adapters import ProviderAdapter
from streamweir.providers.adapters.registry import ADAPTERS, build_headers
from streamweir.providers.encoding.compat_options import CompatOptions, CompatRequest
from streamweir.providers.encoding.normalized_messages import HistoryRules
from streamweir.providers.encoding.option_allowlist import OptionAllowlist
from streamweir.providers.encoding.tool_identifiers import DEFAULT_CALL_ID_RULE
from streamweir.providers.encoding.translator import Translator
from streamweir.providers.models.hosts import HOSTS, Host
from streamweir.providers.provider import Provider, Target
from streamweir.settings import Settings
from streamweir.settings.catalog import ModelRules
from streamweir.settings.providers import Api
from tests.support.request_factory import WEATHER_TOOL

PROVIDER = Provider("new", "minimal", "http://127.0.0.1", Host("minimal"), "fake-key")


class MinimalAdapter(ProviderAdapter):
    api = "minimal"
    allowed_options = "seed"
    default_model_rules = ModelRules(output_limit=100)

    def build_stream_url(self, base_url, model):
        return f"{base_url}/{model}"

    def get_history_rules(self, profile):
        return HistoryRules(DEFAULT_CALL_ID_RULE)

    def build_body(self, plan):
        return {"text": plan.history.turns[0].parts[0].text, "limit": plan.max_tokens}


@pytest.fixture
def prepare_minimal_request(monkeypatch):
    monkeypatch.setitem(ADAPTERS, "minimal", MinimalAdapter())

    def prepare_request(options, **fields):
        request = CompatRequest(model="new/any", prompt="Hello.", extras=options, **fields)
        return Translator(Settings()).prepare(request, Target(PROVIDER, "any"))

    return prepare_request


def test_every_api_has_an_adapter():
    assert ADAPTERS.keys() == set(get_args(Api))


@pytest.mark.parametrize("adapter", ADAPTERS.values(), ids=ADAPTERS)
def test_the_attributes_of_an_adapter_are_consistent(adapter):
    allowlist = OptionAllowlist("any", adapter.allowed_options.split())
    options = adapter.single_tool_call_options

    assert allowlist.filter_options(options) == options
    assert adapter.vendor_host in (*HOSTS, "")
    assert "vertex" in adapter.clouds or not adapter.vertex_publisher


def test_a_new_adapter_needs_only_a_registry_row(prepare_minimal_request):
    prepared = prepare_minimal_request(
        CompatOptions(), max_tokens=999, provider_options={"new": {"seed": 7}}
    )

    assert prepared.body == {"text": "Hello.", "limit": 100, "seed": 7}
    assert build_headers(PROVIDER, {})["authorization"] == "Bearer fake-key"


def test_a_new_adapter_drops_compat_options_with_warnings(prepare_minimal_request):
    options = CompatOptions(disable_parallel_tool_calls=True, reasoning_summary="detailed")
    options.cache.retention = "in_memory"

    prepared = prepare_minimal_request(options, tools=[WEATHER_TOOL])

    assert prepared.body == {"text": "Hello.", "limit": None}
    assert [warning.partition(" was dropped")[0] for warning in prepared.warnings] == [
        "`reasoning.summary`",
        "The limit of one tool call",
        "`prompt_cache_retention` in_memory",
    ]


def test_a_new_adapter_rejects_a_prewarm(prepare_minimal_request):
    with pytest.raises(UnsupportedRequestError, match="`prewarm`"):
        prepare_minimal_request(CompatOptions(is_prewarm=True))
