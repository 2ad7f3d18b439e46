"""An `Idempotency-Key` repeat is recognized whether or not its body counts as large."""

import json

from streamweir.common.offload import LARGE_BODY_BYTES
from tests.support.response_builders import TextSpec, build_stream_body

CALL = {"type": "toolCall", "id": "a", "name": "f", "arguments": {"z": None, "a": "é"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": [CALL], "stopReason": "toolUse"},
    {"role": "toolResult", "toolCallId": "a", "content": "Done"},
]


def test_a_padded_repeat_matches_and_a_changed_message_does_not(gateway, upstream):
    script = upstream.add_script(build_stream_body("anthropic-messages", TextSpec("Hi.")))

    def post_messages(messages, padding):
        body = json.dumps({"model": script.model, "messages": messages}) + " " * padding
        headers = {"idempotency-key": script.name}
        return gateway.http.post("/v1/complete", content=body, headers=headers).status_code

    statuses = [
        post_messages(MESSAGES, 0),
        post_messages(MESSAGES, LARGE_BODY_BYTES),
        post_messages(MESSAGES[:1], LARGE_BODY_BYTES),
    ]

    assert statuses == [200, 200, 409]
    assert len(script.requests) == 1
