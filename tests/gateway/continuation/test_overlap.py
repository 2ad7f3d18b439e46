import random

import pytest

from streamweir.gateway.continuation.overlap import OverlapRemover

SENTENCE = "The quick brown fox jumps over the lazy dog"


def join_texts(previous, continuation, delta_size, **options):
    remover = OverlapRemover(previous, **options)
    offsets = range(0, len(continuation), delta_size)
    parts = [remover.feed(continuation[offset : offset + delta_size]) for offset in offsets]
    text = "".join(parts) + remover.flush(is_truncated=False)
    assert continuation[remover.removed_char_count :] == text or not text
    return previous + text


@pytest.mark.parametrize("delta_size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("previous", "continuation", "expected"),
    [
        (SENTENCE, " and runs.", f"{SENTENCE} and runs."),
        (SENTENCE, "fox jumps over the lazy dog and runs.", f"{SENTENCE} and runs."),
        (SENTENCE, "\n\nover the lazy dog and runs.", f"{SENTENCE} and runs."),
        (SENTENCE, f"{SENTENCE} and runs.", f"{SENTENCE} and runs."),
        (SENTENCE, SENTENCE, SENTENCE),
        (f"{SENTENCE}. ", "The quick brown fox", f"{SENTENCE}. The quick brown fox"),
        (f"{SENTENCE} ", "over the lazy dog and runs.", f"{SENTENCE} and runs."),
        (f"{SENTENCE}\n", "over the lazy dog\n\nNext.", f"{SENTENCE}\n\nNext."),
        ("The quick bro", "brown fox", "The quick brown fox"),
        ("今日はとても良い天気", "とても良い天気ですね🌤", "今日はとても良い天気ですね🌤"),
        ("Hello ", " world", "Hello world"),
        ("One.\n\n", "\n\nTwo.", "One.\n\nTwo."),
        ("One.\n", "\nTwo.", "One.\n\nTwo."),
        ("if ready:\n  ", "  start()", "if ready:\n    start()"),
        ("A good bo", "ok", "A good book"),
        ("It costs 100", "00 yen", "It costs 10000 yen"),
        ("It was very", " very cold", "It was very very cold"),
        ("[0, 0, 0, 0, 0, ", "0, 0, 0, 0]", "[0, 0, 0, 0, 0, 0, 0, 0, 0]"),
        ("| --- | :-: ", "| --- | :-: |", "| --- | :-: | --- | :-: |"),
        ("count += 1\ncount += 1\n", "count += 1\n", "count += 1\ncount += 1\ncount += 1\n"),
        ("Go on. Then stop", ".", "Go on. Then stop."),
    ],
)
def test_only_repeated_text_is_removed(previous, continuation, expected, delta_size):
    assert join_texts(previous, continuation, delta_size) == expected


@pytest.mark.parametrize("delta_size", [1, 1000])
@pytest.mark.parametrize(
    ("previous", "continuation", "expected"),
    [
        ("Hello ", " world", "Hello world"),
        ("Hello ", "world", "Hello world"),
        ("if ready:\n  ", "\n    start()", "if ready:\n    start()"),
        ("Bye. Sleep well.", " Sleep well.", "Bye. Sleep well. Sleep well."),
        (SENTENCE, f"{SENTENCE}.", f"{SENTENCE}."),
    ],
)
def test_whitespace_that_a_prefill_omits_is_not_doubled(
    previous, continuation, expected, delta_size
):
    assert join_texts(previous, continuation, delta_size, is_prefill=True) == expected


def test_anchor_is_removed_even_from_periodic_text():
    assert join_texts("1, 1, 1, 1", "1, 1, 1, 2", 1, anchor="1, 1, 1") == "1, 1, 1, 1, 2"


def test_text_is_buffered_only_while_it_could_be_a_repetition():
    remover = OverlapRemover(SENTENCE)

    assert [remover.feed(delta) for delta in (" the", " end", " the")] == ["", " the end", " the"]
    assert OverlapRemover(SENTENCE).feed(" and") == " and"


def test_repetition_that_is_truncated_is_not_emitted():
    remover = OverlapRemover(SENTENCE)

    assert remover.feed("The quick brown") + remover.flush(is_truncated=True) == ""


def test_any_repeated_suffix_is_removed_from_random_text():
    generator = random.Random(1)
    words = [f"{stem}{index}" for stem in ("word", "語", "🙂x") for index in range(300)]
    for _ in range(500):
        sample = generator.sample(words, 40)
        text = "".join(word + generator.choice([" ", " ", "\n", ", "]) for word in sample)
        join_offset = generator.randrange(20, len(text) - 5)
        start = generator.randrange(0, join_offset - 12)

        assert join_texts(text[:join_offset], text[start:], generator.randint(1, 9)) == text


@pytest.mark.parametrize("delta_size", [1, 7, 1000])
@pytest.mark.parametrize(("repeated_length", "has_anchor"), [(0, False), (30, False), (30, True)])
def test_recurring_sentence_loses_no_text(repeated_length, has_anchor, delta_size):
    text, join_offset = f"{SENTENCE}. " * 12, 200
    anchor = text[join_offset - repeated_length : join_offset] if has_anchor else ""

    assert (
        join_texts(
            text[:join_offset], text[join_offset - repeated_length :], delta_size, anchor=anchor
        )
        == text
    )


def test_text_after_the_anchor_is_not_buffered():
    remover = OverlapRemover("one two, one two, one two", anchor="one two")

    assert remover.feed("one two, one") == ", one"


@pytest.mark.parametrize("length", [8, 12, 30, 100, 1000, 8192, None])
def test_repetition_of_any_length_is_removed_from_a_long_text(length):
    text, join_offset = " ".join(f"語{index}" for index in range(8000)), 40_000
    start = join_offset - length if length else 0

    assert join_texts(text[:join_offset], text[start:], 5) == text
