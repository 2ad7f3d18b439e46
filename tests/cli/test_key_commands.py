"""`streamweir keys`, run in this process."""

import json
import os
import re
import tomllib

import pytest

from streamweir.cli.commands import app
from streamweir.common.errors import ConfigError
from streamweir.settings import load_config
from streamweir.settings.accounting import hash_key
from streamweir.storage.keys.records import KeyChangeReader, has_had_stored_keys


@pytest.fixture
def run_keys(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"STREAMWEIR_DATABASE_URL": "sqlite:///keys.db"})

    def invoke_command(*arguments, is_terminal=False):
        monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
        app(["keys", *arguments], standalone_mode=False)
        return capsys.readouterr()

    return invoke_command


def read_stored_hashes():
    reader = KeyChangeReader(load_config().settings)
    keys = reader.read_initial_keys().keys
    reader.close()
    return [stored.key.sha256 for stored in keys if stored.key]


def test_redirected_output_is_a_toml_table_and_nothing_is_stored(run_keys, tmp_path):
    output = run_keys("new", "web")
    [key] = re.findall(r"sw-\S+", output.err)
    assert tomllib.loads(output.out) == {"keys": {"web": {"sha256": hash_key(key.encode())}}}
    with pytest.raises(Exception, match="add --database"):
        run_keys("new", "web", "--usd-per-day=5")
    assert list(tmp_path.iterdir()) == []


def test_a_key_is_created_listed_rotated_and_revoked(run_keys):
    key = run_keys("new", "web", "--usd-per-month=5", "--expires=15m", is_terminal=True).out
    assert read_stored_hashes() == [hash_key(key.strip().encode())]
    assert re.search(r"web +database +active +20\S+Z +usdPerMonth=5.0", run_keys("list").out)
    key = run_keys("rotate", "web").out
    assert read_stored_hashes() == [hash_key(key.strip().encode())]
    with pytest.raises(ConfigError, match="already a key named `web`"):
        run_keys("new", "web", "--database")
    with pytest.raises(ConfigError, match="`web` is active"):
        run_keys("reset")

    run_keys("revoke", "web")
    assert (read_stored_hashes(), json.loads(run_keys("list", "--json").out)) == ([], [])
    assert has_had_stored_keys(load_config().settings)
    run_keys("reset")
    assert not has_had_stored_keys(load_config().settings)
