"""A configuration for `open_runtime` that takes nothing from the real environment."""

import tomllib

from streamweir.settings import Configuration, Settings
from tests.support.upstream import UPSTREAM_KEY


def build_isolated_config(directory, toml=""):
    settings = Settings(database_url=f"sqlite:///{directory}/test.db", **tomllib.loads(toml))
    return Configuration(settings, {"UPSTREAM_KEY": UPSTREAM_KEY})
