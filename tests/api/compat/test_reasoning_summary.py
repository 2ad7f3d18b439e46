import pytest

from streamweir.providers.encoding.translator import has_default_summary
from streamweir.stream import StreamRequest
from tests.support.compat_translation import TRANSLATOR, parse_request, translate_request
from tests.support.request_factory import CLAUDE, GPT, build_target


def create_native_request(**fields):
    return StreamRequest.model_validate({"model": GPT, "prompt": "Hello.", **fields})


def get_summary(prepared):
    return prepared.body.get("reasoning", {}).get("summary")


@pytest.mark.parametrize("protocol", ["native", "chat", "responses", "messages"])
def test_without_summary_omits_the_default(protocol):
    request = create_native_request() if protocol == "native" else parse_request(protocol, GPT)

    default = TRANSLATOR.prepare(request, build_target(GPT))
    _, omitted = TRANSLATOR.prepare_first_supported(
        request, [build_target(GPT)], without_summary={"openai"}
    )
    _, unaffected = TRANSLATOR.prepare_first_supported(
        request, [build_target(GPT)], without_summary={"azure"}
    )

    assert get_summary(default) == get_summary(unaffected) == "auto"
    assert has_default_summary(request, build_target(GPT), default)
    assert "reasoning" not in omitted.body
    assert not has_default_summary(request, build_target(GPT), omitted)


@pytest.mark.parametrize("without_summary", [False, True])
@pytest.mark.parametrize("summary", ["auto", "concise", "detailed", None])
def test_client_summary_is_never_replaced(summary, without_summary):
    options = {"openai": {"reasoning": {"summary": summary}}}
    for request in (
        create_native_request(reasoning="low", providerOptions=options),
        parse_request("responses", GPT, reasoning={"effort": "low", "summary": summary}),
    ):
        prepared = TRANSLATOR.prepare(request, build_target(GPT), without_summary=without_summary)

        assert get_summary(prepared) == summary
        assert prepared.body["reasoning"]["effort"] == "low"
        assert not has_default_summary(request, build_target(GPT), prepared)


def test_generate_summary_is_an_alias_of_summary():
    prepared = translate_request("responses", GPT, reasoning={"generate_summary": "concise"})

    assert (prepared.body["reasoning"], prepared.warnings) == ({"summary": "concise"}, ())


@pytest.mark.parametrize("model", [CLAUDE, "openai/gpt-4.1"])
def test_unsupported_summary_level_is_reported(model):
    automatic = translate_request("responses", model, reasoning={"summary": "auto"})
    detailed = translate_request("responses", model, reasoning={"summary": "detailed"})

    assert "reasoning" not in detailed.body
    assert automatic.warnings == ()
    assert "`reasoning.summary` was dropped" in detailed.warnings[0]
