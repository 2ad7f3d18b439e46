"""Recognizes a context overflow by what an error message says, in any host's wording."""

import re
from typing import Final


def _compile_multiline_pattern(pattern: str) -> re.Pattern[str]:
    """Compiles a pattern whose line breaks and indentation are only layout."""
    return re.compile(re.sub(r"\n *", "", pattern))


# Causes that rule out an overflow, whatever else the message says.
_OTHER_CAUSE: Final = _compile_multiline_pattern(
    r"""rate.?limit|throttl|too many requests|quota|\b[io]?[rt]p[msdh]\b|\bcredits?\b|\bafford
    |(\bper|\beach|\ba|/).?(sec|second|min|minute|hour|day|week|month)\b(?!-\d)
    |\b(in|within|last|past|every|this) (\d+ ?|one )?(sec|second|min|minute|hour|day|week|month)s?\b
    |hourly|daily|weekly|monthly|billing (period|cycle)|\brate\b|throughput|slow down
    |please wait|(try again|retry) (in|after) \d|concurren|(?<!model's )\bmemory\b
    |每分钟|频率|限流"""
)
_OUTPUT_LIMIT: Final = _compile_multiline_pattern(
    r"""max_(new_|output_|completion_)?tokens|max(output)?tokens|budget.tokens
    |max(imum)? tokens(:| you| must| should| value| param| is| exceed| cannot)
    |(output|completion|new) (tokens?|length|limit)"""
)
_INPUT_SIZE: Final = _compile_multiline_pattern(
    r"""\b(prompt|inputs?|messages?)`? (token|length|size|is too|too|has|contains|exceed|\(\d)
    |(in|of|from) (the |your )?(text )?(messages|prompt|input)|\+|\b(plus|sum|combined)\b"""
)
_REQUESTED_OUTPUT: Final = _compile_multiline_pattern(
    r"too large: (\d{1,12})|\b(\d{1,12}) (?:output tokens|(?:in|for) the (?:completion|output))"
)
_CONTEXT_WINDOW: Final = re.compile(r"context length (?:is|of) (\d{1,12})")
# vLLM subtracts the prompt from the context window to get a default `max_tokens`.
_NEGATIVE_OUTPUT_BUDGET: Final = re.compile(r"max_tokens must be at least 1, got -\d")

# Phrases that identify a context overflow without any other match.
_OVERFLOW_STATEMENT: Final = _compile_multiline_pattern(
    r"""\b(prompt|input|conversation|context|history|messages)( \w+)? (is |are |was )?too long
    |(reduce|shorten) (the |your )?((length|size) of (the |your )?)?(messages|prompt|conversation)
    |maximum (context|prompt|model) length|context.overflow|out of context
    |exceeds? (the )?(available |model's )?(context(?! (deadline|cach))|maximum number of tokens)
    |exceeds? (the )?max(imum)? (message|prompt|input) tokens
    |too many total text bytes|#/prompt: expected maxlength"""
)
# Other messages must name an excess, and either the context limit or the input's size.
_EXCESS: Final = _compile_multiline_pattern(
    r"""exceed|too (long|large|big|many)|(?<!be )(longer|larger|greater|more|bigger) than|overflow
    |\d ?>|\b(over|above|beyond|past) (the |its |\d)|(not|n't) fit|no room|surpass
    |limit (\w+ )?reached
    |(must|should) (be|have) (<|less|fewer|at most|no more|\[)|超|过长
    |(supports?|handles?|accepts?) (at most|only|up to) \d|only (supports?|handles?|accepts?) \d"""
)
_CONTEXT_LIMIT: Final = _compile_multiline_pattern(
    r"""context.?(length|window|size|limit|budget)|\bn ctx\b|上下文|token window|sequence length
    |max(imum)? (allowed |supported )?(context|(model|sequence|seq|prompt|input) (len|token|size))
    |(the|model|model's|available) context\b(?! (deadline|cach))"""
)
_IMPLIED_EXCESS: Final = re.compile(r"\d.{0,80}\b(however|but)\b.{0,80}\d|\bis full\b|\breached\b")
_TOKEN_COUNT: Final = re.compile(r"tokens\b|token (count|limit|length|num|size)|token ?数")
_INPUT_LENGTH: Final = _compile_multiline_pattern(
    r"""\b(prompt|inputs?|messages|conversation|history)\b.{0,60}(length|too (large|big))
    |(length|size) of (the |your )?(prompt|input|messages|conversation)
    |(输入|prompt|提示词).{0,12}长"""
)
# Subjects with a separate limit, such as images or tools, which a shorter history does not fix.
_OTHER_SUBJECT: Final = _compile_multiline_pattern(
    r"""\b(images?|files?|pdf|audio|video|urls?|names?|descriptions?|ids?|schemas?|array|stop
    |tools|functions|metadata|headers?|keys?|pages|bytes|[kmg]i?b|payload|cache control|logit bias
    |account|plan|usage|tier|balance|access)\b"""
)


def is_context_overflow(message: str) -> bool:
    """Whether lowercase `message` says that the input does not fit the model's context window."""
    # Identifiers such as `prompt_tokens` are read as words.
    words = message.replace("_", " ")
    if _NEGATIVE_OUTPUT_BUDGET.search(message):
        return True
    if _OTHER_CAUSE.search(words) or _is_output_limit_error(message, words):
        return False
    if _OVERFLOW_STATEMENT.search(words):
        return True
    has_excess = bool(_EXCESS.search(words))
    if _CONTEXT_LIMIT.search(words) and (has_excess or _IMPLIED_EXCESS.search(words)):
        return True
    names_input_size = _TOKEN_COUNT.search(words) or _INPUT_LENGTH.search(words)
    return has_excess and bool(names_input_size) and not _OTHER_SUBJECT.search(words)


def _is_output_limit_error(message: str, words: str) -> bool:
    """Whether `max_tokens` is too large by itself, so that no shorter input would help."""
    output, window = _REQUESTED_OUTPUT.search(message), _CONTEXT_WINDOW.search(message)
    if output and window:
        return int(output[1] or output[2]) >= int(window[1])
    return bool(_OUTPUT_LIMIT.search(message)) and not _INPUT_SIZE.search(words)
