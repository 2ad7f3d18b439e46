"""Fuzzes the SSE parser, a decoder or overlap removal with byte mutations. Requires atheris.

    python -m fuzz.stream_decoding sse -max_total_time=180    # or overlap, or an API's name

`fuzz.routes` mutates the JSON of a provider's events instead.
"""

import re
import sys
from functools import partial

from fuzz.engine import instrument_modules, run_fuzzer, split_chunks
from streamweir.gateway.continuation.overlap import OverlapRemover
from streamweir.stream import SSEParser
from tests.support.grammar import assert_event_grammar
from tests.support.replay import Replayer
from tests.support.response_builders import load_fixture_cases
from tests.support.upstream import APIS

# The text so far and its continuation, separated by NUL.
OVERLAP_SEEDS = [
    "The quick brown fox jumps \0brown fox jumps over the dog",
    "The quick bro\0brown fox",
    "[0, 0, 0, 0, 0, \0 0, 0, 0, 0]",
    "今日はとても良い天気\n\n\0\n\n今日はとても良い天気ですね",
]


def check_parser(body):
    """Compares the parser with the SSE specification's algorithm, applied to the whole text."""
    expected, data = [], []
    for line in [*re.split(r"\r\n|\r|\n", body.decode("utf-8-sig", "replace")), ""]:
        field, _, value = line.partition(":")
        if field == "data":
            data.append(value.removeprefix(" "))
        elif data and not line:
            expected.append("\n".join(data))
            data = []
    whole_parser, chunked_parser = SSEParser(), SSEParser()
    events = whole_parser.feed(body) + whole_parser.close()
    assert [event.data for event in events] == expected
    assert [
        event for chunk in split_chunks(body) for event in chunked_parser.feed(chunk)
    ] + chunked_parser.close() == events


def check_decoder(replay, api, body):
    """Runs a complete generation, so its terminal event is checked too."""
    options = [{}, {}, {"status": 400}, {"stop": ["ab", "e."], "partial_arguments": True}]
    terminal = assert_event_grammar(replay(api, *split_chunks(body), **options[len(body) % 4]))
    assert terminal.get("error", {}).get("code") != "internal"


def check_overlap(data):
    """Only a prefix of the continuation is removed, and only if it ends the previous text."""
    previous, _, continuation = data.decode(errors="replace").partition("\0")
    if not previous.strip():
        return
    options = [{}, {"is_prefill": True}, {"anchor": previous.strip()[-12:].lstrip()}][len(data) % 3]
    remover = OverlapRemover(previous, **options)
    text = "".join(map(remover.feed, split_chunks(continuation))) + remover.flush(
        is_truncated=False
    )
    assert continuation[remover.removed_char_count :] == text
    assert previous.rstrip().endswith(continuation[: remover.removed_char_count].strip())


def main(target, *flags):
    seeds = [body for api, body, _ in load_fixture_cases().values() if target in (api, "sse")]
    if target == "overlap":
        check, seeds, module_names = check_overlap, map(str.encode, OVERLAP_SEEDS), ["overlap"]
    elif target == "sse":
        check, module_names = check_parser, ["stream.sse"]
    elif target in APIS:
        check, module_names = partial(check_decoder, Replayer(), target), ["decod", "stream.sse"]
    else:
        sys.exit(f"Name one of: sse, overlap, {', '.join(APIS)}.")
    instrument_modules(*module_names)
    run_fuzzer(check, seeds, None, flags)


if __name__ == "__main__":
    main(*sys.argv[1:] or [""])
