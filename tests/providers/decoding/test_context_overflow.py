import pytest

from streamweir.providers import error_classifier


@pytest.mark.parametrize("status", [400, 413, 422, 500, None])
@pytest.mark.parametrize(
    "message",
    [
        "The input (9100 tokens) is longer than the model's context length (8192 tokens).",
        "Your request exceeded model token limit: 4096",
        "Prompt too long",
        "max_tokens must be at least 1, got -512.",
        "Total tokens of image and text exceed max message tokens.",
        "Chat history has grown past the model's 8192-token window.",
        "Sequence length 9000 exceeds 8192",
        "This model supports at most 8192 tokens, but your request has 9000.",
        "The model can only handle 8192 tokens, got 9000",
        "Your request of 9100 tokens exceeds the context window of vendor/sec-1",
        "Prompt exceeds max length",
        "prompt token count of 9100 exceeds the limit of 8192",
        "Input length 9100 exceeds the maximum allowed input length of 8192 tokens.",
        "Range of input length should be [1, 8192]",
        "Input Tokens Exceeded",
        "context window exceeds limit",
        "The tokens to keep from the initial prompt is greater than the context length",
        "Prompt has 9100 tokens, but the configured context size is 8192 tokens",
        "Prompt contains 9100 tokens, too large for model with 8192 maximum context length",
        "`inputs` tokens + `max_new_tokens` must be <= 8192. Given: 9100 `inputs` tokens",
        "`inputs` must have less than 8192 tokens. Given: 9100",
        "input length and `max_tokens` exceed context limit: 8000 + 1000 > 8192",
        "too many tokens: total number of tokens in the prompt cannot exceed 8192",
        "tokens in request more than max tokens allowed",
        "total tokens exceeds the model's max of 8192",
        "Request body too large for this model. Max size: 8192 tokens.",
        "The maximum context length is 8192 tokens. You requested 9100 (9000 in the messages, "
        "100 in the completion).",
        "'max_tokens' is too large: 2000. The maximum context length is 8192 tokens and your "
        "request has 7000 input tokens.",
        "The conversation does not fit in the context window.",
        "The context window is full.",
        "Total message size is over the max_seq_len of 8192.",
        "model_context_window_exceeded",
        "输入长度超过模型上限",
    ],
)
def test_overflow_is_recognized_in_any_wording(status, message):
    error = error_classifier.classify_error_payload({"error": {"message": message}}, status).info

    assert (error.code, error.retryable) == ("context_overflow", False)


@pytest.mark.parametrize("status", [400, 403, 413, 429, 500, None])
@pytest.mark.parametrize(
    "message",
    [
        "Request too large on tokens per min (TPM): Limit 6000, Requested 9100.",
        "Too many tokens, please wait before trying again.",
        "This would exceed 20,000 input tokens per minute. Reduce the prompt length.",
        "Token rate limit exceeded: reduce the length of the messages.",
        "Daily token limit exceeded.",
        "Too many tokens in the last 60 seconds",
        "You exceeded your limit of 40000 input tokens in 1 minute",
        "Token rate exceeded: 50000 tokens > 40000",
        "Exceeded 100000 tokens within the current billing period",
        "Too many tokens, slow down.",
        "The request exceeds the context cache limit",
        "max_tokens must be at least 1, got 0.",
        "Your account has exceeded its token limit.",
        "Prompt tokens limit exceeded: 9100 > 8192. Add more credits.",
        "max_tokens is too large: 99999. This model supports at most 4096 completion tokens.",
        "max_tokens: 99999 > 8192, which is the maximum allowed number of output tokens",
        "`max_tokens` must be less than or equal to 8192, which is less than the `context_window`",
        "max_completion_tokens exceeds the model's maximum context length",
        "The maximum tokens you requested exceeds the model limit of 4096.",
        "too many tokens: max tokens must be less than or equal to 4096",
        "'max_tokens' is too large: 9000. The maximum context length is 8192 tokens and your "
        "request has 20 input tokens.",
        "max_tokens: Input should be less than or equal to 8192",
        "max_tokens must be greater than thinking.budget_tokens",
        "Invalid 'input[3].call_id': string too long. Expected a maximum length of 64.",
        "messages.0.content.1.image: image exceeds 5 MB maximum",
        "messages: length must be greater than 0",
        "Too many stop tokens.",
        "Request exceeds the maximum size",
        "context deadline exceeded",
        "The context size needs more memory than is available.",
        "Unknown parameter: context_length",
    ],
)
def test_other_limits_are_not_an_overflow(status, message):
    assert (
        error_classifier.classify_error_payload({"error": {"message": message}}, status).info.code
        != "context_overflow"
    )


def test_overflow_is_recognized_in_an_error_code():
    error = {"message": "Bad request.", "code": "prompt_too_long"}

    assert (
        error_classifier.classify_error_payload({"error": error}, 400).info.code
        == "context_overflow"
    )
