"""Stream ids and tokens, which are generated in batches."""

import re
import subprocess
import sys

from streamweir.gateway.request_context import generate_id

FORK_PROGRAM = """
import os
from streamweir.gateway.request_context import generate_id

generate_id()
pid = os.fork()
os.write(1, f"{generate_id()} ".encode())
if pid:
    os.waitpid(pid, 0)
"""


def test_ids_are_unique_and_url_safe_across_batches():
    ids = {generate_id() for _ in range(1000)}

    assert len(ids) == 1000
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{22}", value) for value in ids)


def test_a_forked_process_does_not_repeat_the_ids_of_its_parent():
    output = subprocess.check_output([sys.executable, "-c", FORK_PROGRAM])

    assert len(set(output.split())) == 2
