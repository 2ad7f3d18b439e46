import pytest

from streamweir.providers.loader import load_providers
from streamweir.providers.models.hosts import HOSTS
from streamweir.providers.models.pricing import PriceCalculator
from streamweir.settings import Configuration, Settings
from tests.support.request_factory import (
    WEATHER_TOOL,
    build_assistant_message,
    build_target,
    build_thinking_block,
    build_tool_call,
    build_tool_result,
    build_user_message,
    prepare_request,
)
from tests.support.response_builders import TextSpec, build_stream_body

# By host: its key variable and its base URL.
HOSTED = {
    "together": ("TOGETHER_API_KEY", "https://api.together.ai/v1"),
    "fireworks": ("FIREWORKS_API_KEY", "https://api.fireworks.ai/inference/v1"),
    "cerebras": ("CEREBRAS_API_KEY", "https://api.cerebras.ai/v1"),
    "perplexity": ("PERPLEXITY_API_KEY", "https://api.perplexity.ai"),
    "moonshot": ("MOONSHOT_API_KEY", "https://api.moonshot.ai/v1"),
    "zai": ("ZAI_API_KEY", "https://api.z.ai/api/paas/v4"),
    "qwen": ("DASHSCOPE_API_KEY", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"),
    "nvidia": ("NVIDIA_API_KEY", "https://integrate.api.nvidia.com/v1"),
    "huggingface": ("HUGGINGFACE_API_KEY", "https://router.huggingface.co/v1"),
}


def load_test_providers(variables, **settings):
    return load_providers(Configuration(Settings(**settings), variables=variables))


@pytest.mark.parametrize("name", HOSTED)
def test_key_variable_enables_its_host_and_no_other(name):
    variable, base_url = HOSTED[name]

    providers = load_test_providers({variable: "fake-key"})

    assert providers.keys() - load_test_providers({}).keys() == {name}
    assert (providers[name].base_url, providers[name].api_key) == (base_url, "fake-key")


def test_hf_token_is_used_only_once_the_operator_names_the_host():
    token, url = {"HF_TOKEN": "fake-token"}, {"HUGGINGFACE_BASE_URL": "http://127.0.0.1:9/v1"}

    assert "huggingface" not in load_test_providers(token).keys() | load_test_providers(url).keys()
    assert load_test_providers(token | url)["huggingface"].api_key == "fake-token"
    assert (
        load_test_providers(token, providers={"huggingface": {}})["huggingface"].api_key
        == "fake-token"
    )


def test_each_host_is_reached_through_its_variables(start_gateway, upstream):
    names, variables = [*HOSTED, "sglang", "lmstudio"], {}
    for name in names:
        variables[HOSTS[name].key_variables[0]] = f"fake-{name}"
        variables[HOSTS[name].url_variables[0]] = f"{upstream.url}/{name}"
    gateway = start_gateway(**variables)

    for name in names:
        script = upstream.add_script(build_stream_body("openai-chat", TextSpec("Hi")))

        assert gateway.fetch_events(f"{name}/{script.name}")[-1]["reason"] == "stop"
        assert script.requests[0].path == f"/{name}/chat/completions"
        assert script.requests[0].headers["authorization"] == f"Bearer fake-{name}"


@pytest.mark.parametrize(
    ("model", "effort", "expected"),
    [
        ("together/zai-org/GLM-5.2", "off", {"reasoning": {"enabled": False}}),
        ("fireworks/accounts/fireworks/models/qwen4-max", "off", {"reasoning_effort": "none"}),
        ("cerebras/gpt-oss-120b", "off", {"reasoning_effort": "low"}),
        ("perplexity/sonar", "high", {}),
        ("moonshot/kimi-k3", "max", {"reasoning_effort": "max"}),
        ("moonshot/kimi-k2.6", "high", {"thinking": {"type": "enabled"}}),
        ("moonshot/kimi-k2.6", "off", {"thinking": {"type": "disabled"}}),
        ("zai/glm-5.2", "max", {"thinking": {"type": "enabled"}, "reasoning_effort": "max"}),
        ("zai/glm-5.3", "off", {"reasoning_effort": "low"}),
        ("qwen/qwen3.8-flash", "high", {"enable_thinking": True}),
        ("nvidia/nvidia/nemotron-3", "off", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("sglang/local", "off", {"reasoning_effort": "none"}),
    ],
)
def test_reasoning_uses_the_hosts_own_fields(model, effort, expected):
    body = prepare_request(model, reasoning=effort, checked=False).body

    assert body == prepare_request(model, checked=False).body | expected


@pytest.mark.parametrize(
    ("model", "field"),
    [("moonshot/kimi-k3", "reasoning_content"), ("cerebras/gpt-oss-120b", "reasoning")],
)
def test_thinking_before_a_call_is_sent_back_in_the_hosts_field(model, field):
    turn = build_assistant_message(model, build_thinking_block("Hm."), build_tool_call("a"))
    messages = [build_user_message("Hi."), turn, build_tool_result("a", "Rain.")]

    body = prepare_request(model, messages=messages, tools=[WEATHER_TOOL], checked=False).body

    assert body["messages"][1][field] == "Hm."


@pytest.mark.parametrize(
    "name", ["together", "fireworks", "cerebras", "perplexity", "moonshot", "zai"]
)
def test_example_model_has_a_list_price_at_any_base_url(name):
    rates = PriceCalculator(Settings()).get_rates(
        build_target(f"{name}/{HOSTS[name].example_model}")
    )

    assert rates.output > 0


def test_hugging_face_model_has_a_price_only_with_a_partner():
    prices = PriceCalculator(Settings())

    assert prices.get_rates(build_target("huggingface/zai-org/GLM-5.3:together")).output > 0
    assert prices.get_rates(build_target("huggingface/zai-org/GLM-5.3")) is None
