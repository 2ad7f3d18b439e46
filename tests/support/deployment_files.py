"""Paths of the deployment files, and a Dockerfile parser."""

import re
import shlex
from pathlib import Path

from streamweir.settings import Settings

ROOT = Path(__file__).parents[2]
DEPLOY_DIRECTORY = ROOT / "deploy"
# After the drain, the gateway waits for its last frames, its ledger and its log.
SHUTDOWN_MARGIN_SECONDS = 10
DRAIN_TIMEOUT_SECONDS = Settings().timeouts.drain


def parse_dockerfile_stages():
    """Each stage as a list of (instruction, the rest of its line)."""
    text = (ROOT / "Dockerfile").read_text(encoding="utf-8").replace("\\\n", "")
    return [
        re.findall(r"^([A-Z]+) (.*)", stage, re.MULTILINE)
        for stage in re.split(r"^FROM .*", text, flags=re.MULTILINE)[1:]
    ]


def read_image_settings():
    """Return the last stage's instructions by name, with `ENV` as a dict."""
    settings = dict(parse_dockerfile_stages()[-1])
    return settings | {"ENV": dict(pair.split("=", 1) for pair in shlex.split(settings["ENV"]))}
