"""The server's log handlers, writing to a pipe that is full for a while."""

import json
import subprocess
import sys

from tests.support.server import build_clean_environment

LINE_COUNT = 3000
PROGRAM = f"""
import logging
from streamweir.settings import Settings
from streamweir.telemetry.logging import configure_logging

configure_logging(Settings(workers=2))
logger = logging.getLogger("streamweir")
for index in range({LINE_COUNT}):
    logger.info("%s %s", index, "é%s" * 50)
print(flush=True)
input()
logging.root.handlers[0].flush()
logger.info("last")
"""


def test_full_pipe_drops_lines_without_blocking_and_reports_their_count(tmp_path):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command, environment = [sys.executable, "-c", PROGRAM], build_clean_environment(tmp_path)
    with subprocess.Popen(command, env=environment, **pipes) as process:
        process.stdout.readline()
        _, output = process.communicate(b"\n")

    *messages, last_message = [json.loads(line)["message"] for line in output.splitlines()]
    dropped_counts = [int(message.split()[0]) for message in messages if "dropped" in message]
    written_count = sum(message.endswith("é%s") for message in messages)
    assert last_message == "last"
    assert dropped_counts
    assert written_count + sum(dropped_counts) == LINE_COUNT
