"""A tool loop that a session runs.    python agent.py [MODEL] [PROMPT]"""

import sys

from streamweir.client import Client

MODEL = sys.argv[1] if len(sys.argv) > 1 else "demo/tools"
PROMPT = sys.argv[2] if len(sys.argv) > 2 else "How many words are in this question?"


def count_words(text: str) -> int:
    """Counts the words in a text."""
    return len(text.split())


with Client() as client:
    session = client.create_session(MODEL, tools=[count_words])
    print(repr(session.ask(PROMPT)))
    # A session is stored until it is deleted.
    session.delete()
