"""A malformed tool, provider block or signature is translated or rejected, and never a crash."""

import base64
import contextlib
import copy
import json
import random

import pytest

from streamweir.api.compat.signature_envelope import SignatureOrigin, encode_signature_envelope
from streamweir.common.errors import GatewayError
from streamweir.stream import File, ProviderData, Text
from tests.support.compat_translation import translate_request
from tests.support.json_variants import iterate_variants
from tests.support.request_factory import CLAUDE, GEMINI, GPT
from tests.support.sdk_clients import SCHEMA, USER_MESSAGE
from tests.support.search_streams import ANTHROPIC_BLOCKS, IMAGE_DATA, SEARCH_ITEM

ORIGIN = SignatureOrigin("anthropic", "anthropic-messages", CLAUDE.partition("/")[2])
DATA_TOKEN = encode_signature_envelope(ProviderData(name="container", signature="{}"), ORIGIN)
FILE_TOKEN = encode_signature_envelope(File(mime_type="image/png", data=IMAGE_DATA), ORIGIN)
TEXT_TOKEN = encode_signature_envelope(Text(text="", signature="[1]"), ORIGIN, (2, 0))
FORGED_TOKEN = (
    FILE_TOKEN.rpartition(".")[0] + "." + base64.urlsafe_b64encode(b'{"url":[1]}').decode()
)
REPLACEMENTS = [None, 0, True, "", "x", [], [1], [{}], {}, {"type": []}, FORGED_TOKEN, DATA_TOKEN]
MARKER = {"cache_control": {"type": "ephemeral"}}
REFERENCES = [{"type": "tool_reference", "tool_name": "weather"}]
REQUESTS = {
    "messages": {
        "container": DATA_TOKEN,
        "tools": [
            {"type": "web_search_20250305", "name": "web_search", "allowed_domains": ["a.com"]},
            {"type": "computer_20250124", "name": "computer", "display_width_px": 1},
            {"name": "weather", "input_schema": SCHEMA, "defer_loading": True},
        ],
        "messages": [
            USER_MESSAGE,
            {
                "role": "assistant",
                "content": [
                    {"type": "compaction", "content": "Summary."},
                    {"type": "redacted_thinking", "data": DATA_TOKEN, **MARKER},
                    *ANTHROPIC_BLOCKS,
                    {"type": "tool_use", "id": "toolu_1", "name": "find", "input": {}},
                ],
                "files": [{"data": IMAGE_DATA, "signature": FILE_TOKEN}],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "toolu_1", "content": REFERENCES}
                ],
            },
        ],
    },
    "responses": {
        "tools": [
            {"type": "web_search", "filters": {"allowed_domains": ["a.com"]}},
            {"type": "shell"},
        ],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "shell"}]},
        "text": {"format": {"type": "text"}},
        "input": [
            USER_MESSAGE,
            {"type": "compaction", "id": "cmp_1", "encrypted_content": "b3BhcXVl"},
            SEARCH_ITEM,
            {"type": "reasoning", "encrypted_content": FILE_TOKEN, **MARKER},
            {
                "type": "image_generation_call",
                "id": "ig_1",
                "result": IMAGE_DATA,
                "output_format": "png",
            },
            {"role": "assistant", "content": "Hello.", "signature": f"{TEXT_TOKEN} {TEXT_TOKEN}"},
            {"type": "shell_call", "call_id": "call_1", "action": {"commands": ["ls"]}},
            {
                "type": "shell_call_output",
                "call_id": "call_1",
                "output": [{"outcome": {"type": "exit"}}],
            },
        ],
    },
    "chat": {
        "web_search_options": {"user_location": {}},
        "messages": [
            USER_MESSAGE,
            {
                "role": "assistant",
                "content": "Hello.",
                "images": [{"type": "image_url", "image_url": {"url": IMAGE_DATA}}],
                "reasoning_details": [
                    {"index": index, "signature": token}
                    for index, token in enumerate((TEXT_TOKEN, FILE_TOKEN))
                ],
            },
            {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AAAA"}}]},
        ],
    },
}


@pytest.mark.parametrize("protocol", REQUESTS)
def test_any_replaced_value_is_translated_or_rejected(protocol):
    request, generator = json.loads(json.dumps(REQUESTS[protocol])), random.Random(1)
    assert translate_request(protocol, GEMINI, **request).body

    for _, variant in iterate_variants(request, lambda: REPLACEMENTS):
        model = generator.choice((CLAUDE, GPT, GEMINI))
        with contextlib.suppress(GatewayError):
            translate_request(protocol, model, **copy.deepcopy(variant))
