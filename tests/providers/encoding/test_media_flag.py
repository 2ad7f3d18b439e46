"""Admission measures a request's media only if `PreparedRequest.may_have_media` is true."""

import pytest

from tests.support.request_factory import CLAUDE, prepare_request

IMAGE = {"type": "image", "mimeType": "image/png", "url": "https://a.example/a.png"}
CALL = {"type": "toolCall", "id": "a", "name": "f", "arguments": {}}
CALL_MESSAGE = {"role": "assistant", "content": [CALL]}
RESULT = {"role": "toolResult", "toolCallId": "a"}
UNREADABLE_FILE = {"type": "file", "mimeType": "application/zip", "fileId": "f"}


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([CALL_MESSAGE, RESULT | {"content": "Done"}], False),
        ([{"role": "user", "content": [IMAGE]}], True),
        ([CALL_MESSAGE, RESULT | {"content": [IMAGE]}], True),
        ([RESULT | {"content": [IMAGE]}], True),
        ([{"role": "assistant", "content": [UNREADABLE_FILE]}], True),
    ],
    ids=["text", "user", "result", "dropped result", "dropped file"],
)
def test_the_flag_covers_sent_and_dropped_media(messages, expected):
    assert prepare_request(CLAUDE, messages=messages, prompt="Next").may_have_media is expected
