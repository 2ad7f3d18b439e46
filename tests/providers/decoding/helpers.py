"""What the decoders' tests share."""

from tests.support.grammar import assert_event_grammar


def decode_message(replay, api, *chunks):
    """Asserts the event grammar, and returns the final message."""
    return assert_event_grammar(replay(api, *chunks))["message"]


def remove_signatures(content):
    return [{name: block[name] for name in block.keys() - {"signature"}} for block in content]


def split_chunks(body, size):
    return [body[offset : offset + size] for offset in range(0, len(body), size)]


def iterate_members(value):
    """Yields every (container, key) pair in a JSON value."""
    keys = range(len(value)) if type(value) is list else value if type(value) is dict else ()
    for key in keys:
        yield value, key
        yield from iterate_members(value[key])
