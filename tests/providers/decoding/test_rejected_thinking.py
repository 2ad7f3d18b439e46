"""The errors after which a request is retried without its earlier thinking."""

import pytest

from streamweir.providers.error_classifier import ThinkingRejectedError, classify_error_payload


@pytest.mark.parametrize(
    ("error", "is_rejected_thinking"),
    [
        ({"message": "messages.1.content.0: Invalid `signature` in `thinking` block"}, True),
        ({"message": "messages.1.content.0: Invalid `data` in `redacted_thinking` block"}, True),
        ({"message": "The encrypted content for item rs_1 could not be verified."}, True),
        ({"message": "No.", "code": "invalid_encrypted_content"}, True),
        ({"message": "Corrupted thought signature."}, True),
        ({"message": "Function call is missing a thought_signature."}, False),
        ({"message": "Invalid `data` in `image` block"}, False),
    ],
)
def test_a_rejected_signature_is_recognized(error, is_rejected_thinking):
    failure = classify_error_payload({"error": error}, 400)

    assert isinstance(failure, ThinkingRejectedError) == is_rejected_thinking
    assert failure.info.code == "invalid_request"
