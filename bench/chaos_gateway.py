"""Runs the gateway's CLI. On SIGUSR1 it writes its resource counts to $RESOURCE_COUNTS_PATH."""

import asyncio
import gc
import json
import os
import signal
import sys
from pathlib import Path

from streamweir.cli import main
from streamweir.storage.streams.event_log import StreamLog
from streamweir.telemetry import metrics


def write_resource_counts(*_: object) -> None:
    gc.collect()
    counts = {
        "tasks": len(asyncio.all_tasks()),
        "logs": sum(isinstance(value, StreamLog) for value in gc.get_objects()),
        "objects": sys.getallocatedblocks(),
    }
    temporary_file = Path("counts.tmp")
    temporary_file.write_text(json.dumps(counts))
    temporary_file.replace(os.environ["RESOURCE_COUNTS_PATH"])


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, write_resource_counts)
    # The run uses hundreds of models. Their series, one for each outcome, would look like a leak.
    assert metrics._MAX_MODEL_LABELS
    metrics._MAX_MODEL_LABELS = 0
    main()
