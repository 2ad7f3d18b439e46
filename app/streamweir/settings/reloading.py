"""Derives the configuration that a running process may adopt from a newly loaded one."""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any, Final, NamedTuple

from pydantic import BaseModel

from streamweir.settings.loading import Configuration

# These are read once, by a component that outlives a configuration snapshot.
RESTART_SETTINGS: Final = (
    *("host", "port", "workers", "valkey_url", "database_url", "persist_streams", "cors_origins"),
    *("telemetry", "hooks", "mcp_servers", "sessions.lease", "sessions.retention_days"),
    *("timeouts.request_header", "timeouts.request_body", "timeouts.connect"),
    *("timeouts.stalled_reader", "timeouts.retention", "timeouts.drain"),
    *("limits.request_memory_bytes", "limits.store_bytes"),
)


class Reload(NamedTuple):
    config: Configuration
    # The changed settings that keep their previous value in `config` until a restart.
    restart_settings: list[str]


def plan_reload(current: Configuration, loaded: Configuration) -> Reload:
    old, new = current.settings, loaded.settings
    names = [
        changed_name
        for name in RESTART_SETTINGS
        for changed_name in _find_changes(name, *map(attrgetter(name), (old, new)))
    ]
    # A reload may restrict access, but never opens a gateway.
    if new.allow_anonymous and not old.allow_anonymous:
        names.append("allow_anonymous")
    for name in names:
        new = _replace_setting(new, name, attrgetter(name)(old))
    config = replace(
        loaded,
        settings=new,
        had_keys=current.had_keys or bool(old.keys or old.api_key),
        had_admin_key=current.had_admin_key or bool(old.admin_key),
    )
    return Reload(config, names)


def _find_changes(name: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, BaseModel):
        for field, value in old:
            yield from _find_changes(f"{name}.{field}", value, getattr(new, field))
    elif old != new:
        yield name


def _replace_setting(section: Any, name: str, value: Any) -> Any:
    field, _, nested_name = name.partition(".")
    if nested_name:
        value = _replace_setting(getattr(section, field), nested_name, value)
    return section.model_copy(update={field: value})
