"""The entry point of the `streamweir` command."""

import gc
import sys
from typing import Final

from streamweir.server.signals import block_sighup

# With the default of 700, collections during the imports take a tenth of a command's time.
_GC_THRESHOLD: Final = 50_000


def main() -> None:
    # Block SIGHUP before the imports, which are slow enough for a signal to arrive during them.
    if sys.argv[1:2] == ["serve"]:
        block_sighup()
    gc.set_threshold(_GC_THRESHOLD)
    from streamweir.cli.commands import run_command

    run_command()
