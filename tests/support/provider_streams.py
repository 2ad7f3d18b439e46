"""Every provider stream in tests/fixtures, and in the directory that `SHARED_CORPUS` names."""

import json
import os
from pathlib import Path

from tests.support.response_builders import FIXTURES_DIRECTORY
from tests.support.upstream import RESET, Reply, build_error_reply

CORPUS = Path(os.environ["SHARED_CORPUS"]) if os.environ.get("SHARED_CORPUS") else None


def _find_cases(*directories):
    return {
        f"{directory.name}/{path.parent.name}/{path.stem}": path
        for directory in directories
        for path in sorted(directory.glob("*/*.json"))
    }


STREAMS = _find_cases(FIXTURES_DIRECTORY)
if CORPUS:
    assert CORPUS.is_dir(), "SHARED_CORPUS is not a directory"
    STREAMS |= _find_cases(CORPUS / "recorded", CORPUS / "quirks", CORPUS / "errors")


def build_reply(path):
    case = json.loads(path.read_text(encoding="utf-8"))
    if "expect" not in case:
        body = case["body"]
        return build_error_reply(case["status"], body.encode() if isinstance(body, str) else body)
    http = case.get("http", {})
    # The pause lets the bytes be read, which a reset would otherwise discard.
    final_steps = (0.1, RESET) if http.get("end") == "reset" else ()
    body = path.with_suffix(".sse").read_bytes()
    return Reply(body, *final_steps, status=http.get("status", 200), headers=http.get("headers"))
