import pytest

from streamweir.providers import error_classifier

UNVERIFIED = "Your organization must be verified to generate reasoning summaries."


@pytest.mark.parametrize("status", [400, 422, None])
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ({"message": UNVERIFIED, "param": "reasoning.summary", "code": "unsupported_value"}, True),
        ({"message": UNVERIFIED}, True),
        ({"message": "Not supported with this model.", "param": "reasoning.summary"}, True),
        ({"message": "Unknown parameter: 'reasoning.summary'."}, True),
        ({"message": 'json: unknown field "summary"'}, True),
        ({"detail": [{"loc": ["body", "reasoning", "summary"], "msg": "Not permitted"}]}, True),
        ({"message": "Missing required parameter: 'input[1].summary'."}, False),
        ({"message": "Unknown field `summary`.", "param": "input[3]"}, False),
        ({"message": "Your organization must be verified to stream.", "param": "stream"}, False),
        ({"message": "Unsupported value.", "param": "reasoning.effort"}, False),
        ({"message": "Too many reasoning summaries.", "code": "rate_limit_exceeded"}, False),
    ],
)
def test_rejected_reasoning_summary_has_its_own_error_class(status, error, expected):
    failure = error_classifier.classify_error_payload({"error": error}, status)

    assert isinstance(failure, error_classifier.ReasoningSummaryRejectedError) == expected
