"""Rules, the JSON tokenizer and the edit guard, with their input split at any offset."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamweir.common.regex import PatternSet
from streamweir.sessions.guardrails.edit_guard import (
    AttachedFiles,
    EditChecker,
    EditGuard,
    EditRejectedError,
    GlobSet,
    normalize_path,
)
from streamweir.sessions.guardrails.json_tokenizer import JsonTokenizer
from streamweir.sessions.guardrails.rules import SEARCH_BYTES_PER_CHUNK, RuleMatcher, RuleSet
from streamweir.stream.sessions import Guard, Rule

PATTERNS = ["ab", "^b", "a$", r"\bab\b", r"a\Bb", "(?m)^a", "(?m)b$", r"a\s+b", "é.a", r"^\w+$"]
SPLIT_OFFSETS = st.lists(st.integers(0, 200), max_size=12)
JSON_VALUES = st.recursive(
    st.text(max_size=8) | st.integers() | st.booleans(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


def split_text(text, offsets):
    bounds = sorted({0, len(text), *(offset % (len(text) + 1) for offset in offsets)})
    return [text[start:end] for start, end in itertools.pairwise(bounds)]


def create_matcher(pattern):
    return RuleSet([Rule(name="r", pattern=pattern, reminder="x")]).create_matcher({0}, "text")


@given(st.sampled_from(PATTERNS), st.text("ab é\n", min_size=1, max_size=12), SPLIT_OFFSETS)
def test_rule_matches_chunks_exactly_if_it_matches_whole_text(pattern, text, offsets):
    # Python's `$` also matches before a last newline.
    oracle = re.compile(pattern if "(?m)" in pattern else pattern.replace("$", r"\Z"), re.ASCII)
    matcher, prefix, has_matched = create_matcher(pattern), "", False

    for chunk in split_text(text, offsets):
        prefix += chunk
        has_matched = has_matched or bool(matcher.feed(chunk))
        is_held = matcher.cleared_byte_count < matcher.fed_byte_count
        assert has_matched or is_held == bool(oracle.search(prefix))

    assert (has_matched or bool(matcher.finish())) == bool(oracle.search(text))


@pytest.mark.parametrize("pattern", ["^b", r"\bb", "(?m)^b"])
def test_start_anchors_do_not_match_inside_long_text(pattern):
    matcher = create_matcher(pattern)

    assert not any(matcher.feed(chunk) for chunk in ["a", *["b" * 100] * 100])
    assert not matcher.finish()


@given(st.lists(st.integers(1, 3 * SEARCH_BYTES_PER_CHUNK), max_size=8), st.integers(1, 3))
def test_chunk_that_completes_match_is_never_cleared(chunk_sizes, split_index):
    matcher = create_matcher("BEGIN.*END")
    for chunk in ["BEGIN", *("x" * size for size in chunk_sizes), "END"[: split_index - 1]]:
        assert not matcher.feed(chunk)
    byte_count_before_match = matcher.fed_byte_count

    for chunk in ["END"[split_index - 1 :], *["y"] * 100]:
        if matcher.feed(chunk):
            return
        assert matcher.cleared_byte_count <= byte_count_before_match
    pytest.fail("the match was never found")


@pytest.mark.parametrize("chunk_count", [2_000, 20_000])
def test_searched_bytes_grow_linearly_with_text(chunk_count):
    searched_sizes = []
    patterns = PatternSet([], lambda text: searched_sizes.append(len(text)))
    matcher = RuleMatcher(patterns, {0}, {0})

    for _ in range(chunk_count):
        matcher.feed("x" * 20)

    assert len(searched_sizes) > 500
    assert sum(searched_sizes) < chunk_count * 1.1 * SEARCH_BYTES_PER_CHUNK


def list_leaves(value, field=""):
    if isinstance(value, dict):
        return [leaf for name, item in value.items() for leaf in list_leaves(item, name)]
    if isinstance(value, list):
        return [leaf for item in value for leaf in list_leaves(item, field)]
    return [(field, value if isinstance(value, str) else json.dumps(value))]


@given(JSON_VALUES, st.booleans(), st.sampled_from([None, 1]), SPLIT_OFFSETS)
def test_tokenizer_yields_each_value_unescaped(value, is_ascii, indent, offsets):
    tokenizer, actual_leaves, text = JsonTokenizer(), [], ""

    for delta in split_text(
        json.dumps({"a": value}, ensure_ascii=is_ascii, indent=indent), offsets
    ):
        for fragment in tokenizer.feed(delta):
            text += fragment.text
            if fragment.is_last:
                actual_leaves.append((fragment.field, text))
                text = ""

    assert actual_leaves == list_leaves({"a": value})


@given(
    st.lists(st.sampled_from([*'{}[]",:\\u d8c0x', "\\ud83d", '"path"', '"diff":"'])), SPLIT_OFFSETS
)
def test_invalid_json_yields_valid_text_without_exception(tokens, offsets):
    tokenizer, checker = JsonTokenizer(), EditChecker(EditGuard(Guard()), AttachedFiles({}, ()))

    for delta in split_text("".join(tokens), offsets):
        for fragment in tokenizer.feed(delta):
            assert fragment.text.encode().decode() == fragment.text
            checker.feed(fragment)


@pytest.mark.parametrize(
    ("globs", "denied", "allowed"),
    [
        ([".env"], [".env", "a/.env", "./.ENV", "a/../.env", "C:\\a\\.env"], [".envy", "a.env"]),
        (["secrets/"], ["secrets/a/b", "/srv/secrets/a"], ["secrets.md", "secrets/../a"]),
        (["*.pem"], ["a.pem", "a/b.pem"], ["a.pem.txt"]),
        (["src/**/gen_?.py"], ["src/gen_a.py", "/r/src/a/b/gen_b.py"], ["src/gen_ab.py"]),
        (["/etc/**"], ["/etc/passwd", "//etc/a"], ["/srv/etc/a"]),
        ([".env*", "!.env.example"], [".env.local"], [".env.example"]),
        (["a[0-9]+(x)"], ["a1+(x)"], ["a11x"]),
    ],
)
def test_globs_match_equivalent_spellings_of_path(globs, denied, allowed):
    find_match = GlobSet(globs).find_match

    assert [path for path in denied + allowed if find_match(normalize_path(path))] == denied


FILES = {"a.py": "x = 1\r\nx = 2\r\n-- note\r\n", "b.py": "y = 1\n"}
HEADER = "--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n"
FIRST_EDIT = {"new_string": "22", "old_string": "1", "replace_all": False}
MISSING, DENIED = "text_not_found", "denied_path"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"path": "a.py", "oldText": "x = 2\n-- no"}, None),
        ({"path": "a.py", "oldText": "x = 3"}, MISSING),
        ({"old_string": "x = 3", "file_path": "./a.py"}, MISSING),
        ({"path": "unattached.py", "oldText": "anything"}, None),
        ({"path": "a.py", "newText": ".env", "oldText": ""}, None),
        ({"edits": [{"oldText": "x = 1"}, {"oldText": "y"}], "path": "a.py"}, MISSING),
        ({"edits": [{"oldText": "x", "path": "a.py"}, {"oldText": "y", "path": "b.py"}]}, None),
        (
            {
                "path": "b.py",
                "edits": [FIRST_EDIT, {"old_string": "y = 22"}, {"old_string": "= 1"}],
            },
            None,
        ),
        ({"edits": [FIRST_EDIT, {"old_string": "y = 22"}], "path": "b.py"}, None),
        ({"path": "b.py", "edits": [FIRST_EDIT, {"old_string": "z = 22"}]}, MISSING),
        ({"path": "b.py", "diff": "<<<<<<< SEARCH\n-------\ny = 1\n=======\n- item"}, None),
        ({"diff": f"From {'a' * 40} Mon\n- why\n---\n{HEADER}-x = 1\n-- \n2.39"}, None),
        ({"diff": f"From {'a' * 40} Mon\n- why\n---\n{HEADER}-x = 9"}, MISSING),
        ({"input": "*** Begin Patch\n*** Update File: .env\n"}, DENIED),
        ({"content": "late", "path": ".env"}, DENIED),
        ({"diff": f"{HEADER}-x = 1\n--- note\n+z\n--- b.py\n+++ b.py\n-y = 1"}, None),
        ({"diff": f"{HEADER}--- other\n+z"}, MISSING),
        ({"diff": "@@\n-x = 9", "path": "a.py"}, MISSING),
        ({"diff": "--- /dev/null\n+++ b/.env\n+x"}, DENIED),
        ({"patch": "*** Update File: b.py\n-x = 1\n"}, MISSING),
        ({"patch": "*** Update File: b.py\n*** Move to: .env\n"}, DENIED),
    ],
)
@pytest.mark.parametrize("size", [1, 5, 1000])
def test_guard_rejects_only_invalid_edits(arguments, reason, size):
    tokenizer, text, actual_reason = JsonTokenizer(), json.dumps(arguments), None
    checker = EditChecker(EditGuard(Guard(deny_paths=[".env"])), AttachedFiles(FILES, ()))

    try:
        for offset in range(0, len(text), size):
            for fragment in tokenizer.feed(text[offset : offset + size]):
                checker.feed(fragment)
    except EditRejectedError as error:
        actual_reason = error.reason

    assert actual_reason == reason


@given(st.text("ab\n", max_size=20), st.text("ab\n", max_size=6), SPLIT_OFFSETS)
def test_old_text_is_rejected_at_first_mismatch(file_text, old_text, offsets):
    tokenizer, checker = (
        JsonTokenizer(),
        EditChecker(EditGuard(Guard()), AttachedFiles({"f": file_text}, ())),
    )

    def feed(delta):
        for fragment in tokenizer.feed(delta):
            checker.feed(fragment)

    feed('{"path": "f", "oldText": "')
    prefix = ""
    for part in split_text(old_text, offsets):
        prefix += part
        if prefix not in file_text:
            with pytest.raises(EditRejectedError):
                feed(json.dumps(part)[1:-1])
            return
        feed(json.dumps(part)[1:-1])
