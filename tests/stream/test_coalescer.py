from itertools import groupby, pairwise

from hypothesis import given
from hypothesis import strategies as st

from streamweir.stream import Coalescer, Text, TextDelta, TextEnd, TextStart, ThinkingDelta
from tests.support.stream_strategies import generate_streams

INTERVAL = 50


def build_delta(text, index=0):
    return TextDelta(content_index=index, delta=text)


def push_events(coalescer, *events):
    for event in events:
        coalescer.push(event)
    return coalescer


def create_started_coalescer(*indexes):
    coalescer = push_events(
        Coalescer(INTERVAL), *(build_delta("first", index) for index in indexes)
    )
    assert coalescer.take(0) == [build_delta("first", index) for index in indexes]
    return coalescer


def simulate_writer(arrivals, interval=INTERVAL):
    """Maps input (time, event) pairs to the output pairs of a writer with an exact timer."""
    coalescer, output = Coalescer(interval), []
    for now, event in [*arrivals, (float("inf"), None)]:
        if (due := coalescer.due_at) is not None and due <= now:
            output += [(due, released) for released in coalescer.take(due)]
        if event:
            output += [(now, released) for released in push_events(coalescer, event).take(now)]
    return output


def merge_all_deltas(events):
    def get_merge_key(event):
        return (event.type, event.content_index) if hasattr(event, "delta") else event

    return [
        (key, "".join(getattr(event, "delta", "") for event in group))
        for key, group in groupby(events, get_merge_key)
    ]


def test_later_deltas_are_buffered_and_merged_until_due():
    coalescer = push_events(create_started_coalescer(0), build_delta("a"), build_delta("b"))
    assert (coalescer.take(49), coalescer.due_at) == ([], 50)
    assert (coalescer.take(50), coalescer.due_at) == ([build_delta("ab")], None)


def test_delta_after_idle_interval_is_released_immediately():
    assert push_events(create_started_coalescer(0), build_delta("a")).take(500) == [
        build_delta("a")
    ]


def test_non_delta_event_releases_buffered_deltas_first():
    end = TextEnd(content_index=0, block=Text(text="firsta"))
    assert push_events(create_started_coalescer(0), build_delta("a"), end).take(1) == [
        build_delta("a"),
        end,
    ]


def test_only_consecutive_deltas_of_one_block_merge():
    coalescer = push_events(
        create_started_coalescer(0, 1),
        build_delta("a"),
        build_delta("b", 1),
        build_delta("c", 1),
        build_delta("d"),
    )
    assert coalescer.flush() == [build_delta("a"), build_delta("bc", 1), build_delta("d")]


def test_deltas_of_different_types_do_not_merge():
    coalescer = push_events(create_started_coalescer(0), build_delta("a"))
    coalescer.push_delta(ThinkingDelta, 0, "b")
    assert coalescer.flush() == [build_delta("a"), ThinkingDelta(content_index=0, delta="b")]


def test_restarted_index_releases_first_delta_immediately():
    start = TextStart(content_index=0)
    assert push_events(create_started_coalescer(0), start, build_delta("a")).take(1) == [
        start,
        build_delta("a"),
    ]


def test_empty_delta_is_dropped():
    assert push_events(
        Coalescer(INTERVAL), build_delta(""), build_delta("a"), build_delta("")
    ).flush() == [build_delta("a")]


def test_flush_does_not_postpone_next_release():
    coalescer = create_started_coalescer(0)
    for _ in range(10):
        assert push_events(coalescer, build_delta("a")).flush() == [build_delta("a")]
    assert push_events(coalescer, build_delta("b")).due_at == INTERVAL


@given(generate_streams())
def test_zero_interval_disables_buffering_and_merging(stream):
    assert push_events(Coalescer(0), *stream).take(0) == stream


@given(generate_streams(), st.data())
def test_order_and_content_are_preserved_and_only_later_deltas_are_delayed(stream, data):
    times = sorted(data.draw(st.integers(0, 400)) for _ in stream)
    arrivals = list(zip(times, stream, strict=True))
    output = simulate_writer(arrivals)

    def list_first_events(timed):
        firsts = {}
        for time, event in timed:
            firsts.setdefault((event.type, getattr(event, "content_index", None)), (time, event))
        return list(firsts.values())

    assert merge_all_deltas(event for _, event in output) == merge_all_deltas(stream)
    assert list_first_events(output) == list_first_events(arrivals)


@given(st.lists(st.integers(0, 400), min_size=1).map(sorted))
def test_deltas_are_released_once_per_interval_with_bounded_delay(times):
    output = simulate_writer([(time, build_delta("x")) for time in times])
    release_times = [time for time, event in output for _ in event.delta]
    assert all(later - earlier >= INTERVAL for (earlier, _), (later, _) in pairwise(output))
    assert all(
        0 <= released_at - arrived_at <= INTERVAL
        for arrived_at, released_at in zip(times, release_times, strict=True)
    )


def test_flood_of_interleaved_deltas_is_released_in_order_before_it_is_due():
    deltas = [build_delta(str(number), number % 2) for number in range(2000)]
    coalescer = push_events(create_started_coalescer(0, 1), *deltas)
    early_deltas, remaining_deltas = coalescer.take(1), coalescer.flush()
    assert early_deltas + remaining_deltas == deltas
    assert len(remaining_deltas) <= 512
