"""The `streamweir keys` commands. They use the database directly, so no gateway has to run."""

import re
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final, TypeVar

import typer

if TYPE_CHECKING:
    from streamweir.gateway.key_administration import KeyAdministration

T = TypeVar("T")

_SECONDS_PER_UNIT: Final = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_LIST_COLUMNS: Final = ("name", "source", "status", "expiresAt")

ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", help="The TOML file. Default: ./streamweir.toml, if it exists."),
]
KeyName = Annotated[str, typer.Argument(help="The key's name, such as `web`.")]

keys_app = typer.Typer(no_args_is_help=True, help="Manage the API keys of the gateway's clients.")


@keys_app.command("new")
def create_key(
    name: KeyName,
    *,
    use_database: Annotated[
        bool | None,
        typer.Option(
            "--database/--toml",
            help="Store the key, or print a table for streamweir.toml. Default: --database on a "
            "terminal, and --toml when the output is redirected. Limits need --database.",
            show_default=False,
        ),
    ] = None,
    expires: Annotated[
        str | None, typer.Option(help="A duration such as 15m or 30d, or an RFC 3339 time.")
    ] = None,
    models: Annotated[
        list[str] | None, typer.Option("--model", help="An allowed alias or pattern. Repeatable.")
    ] = None,
    requests_per_minute: int | None = None,
    concurrent_streams: int | None = None,
    usd_per_day: float | None = None,
    usd_per_month: float | None = None,
    config: ConfigFile = None,
) -> None:
    """Create a key and print it once."""
    options: dict[str, Any] = {
        "expiresAt": None if expires is None else _parse_expiry(expires),
        "models": models or None,
        "requestsPerMinute": requests_per_minute,
        "concurrentStreams": concurrent_streams,
        "usdPerDay": usd_per_day,
        "usdPerMonth": usd_per_month,
    }
    has_options = any(value is not None for value in options.values())
    # Without this check, `>> streamweir.toml` would write the key itself to the file.
    if has_options and not (use_database or (use_database is None and sys.stdout.isatty())):
        raise typer.BadParameter(
            "only a stored key takes limits or an expiry, and the output is redirected or --toml "
            "is set: add --database, or write the limits in streamweir.toml."
        )
    if not (sys.stdout.isatty() if use_database is None else use_database):
        _print_toml_key(name)
        return
    from streamweir.common.validation_messages import validate_model
    from streamweir.stream.admin import NewKey

    values = {"name": name, **options}
    secret = _run_operation(config, lambda keys: keys.create_key(validate_model(NewKey, values)))
    print("The key, shown only this once:", file=sys.stderr)
    print(secret.key)


@keys_app.command("list")
def list_keys(
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    config: ConfigFile = None,
) -> None:
    """List the keys of the database and of the configuration."""
    import json

    import msgspec

    from streamweir.stream.admin import KeyQuery

    page, _ = _run_operation(config, lambda keys: keys.list_keys(KeyQuery()))
    descriptions = msgspec.to_builtins(page)
    if as_json:
        print(json.dumps(descriptions, indent=2))
        return
    if not descriptions:
        print("There are no keys. Create one with `streamweir keys new NAME`.", file=sys.stderr)
        return
    rows = [["NAME", "SOURCE", "STATUS", "EXPIRES", "SETTINGS"]]
    for description in descriptions:
        description.pop("createdAt", None)
        cells = [description.pop(column, "never") for column in _LIST_COLUMNS]
        settings = (f"{name}={json.dumps(value)}" for name, value in description.items())
        rows.append([*cells, " ".join(settings)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@keys_app.command("rotate")
def rotate_key(name: KeyName, config: ConfigFile = None) -> None:
    """Replace a stored key's secret. Its settings, sessions and open streams are kept."""
    secret = _run_operation(config, lambda keys: keys.rotate_key(name))
    print("The new key, shown only this once:", file=sys.stderr)
    print(secret.key)


@keys_app.command("revoke")
def revoke_key(name: KeyName, config: ConfigFile = None) -> None:
    """Delete a stored key, and end its streams."""
    _run_operation(config, lambda keys: keys.revoke_key(name))
    print(f"The key `{name}` is revoked.", file=sys.stderr)


@keys_app.command("reset")
def reset_key_requirement(config: ConfigFile = None) -> None:
    """After every stored key is revoked, let the gateway start without keys again."""
    _run_operation(config, lambda keys: keys.store.clear_key_requirement())
    print("The database no longer requires a key. Restart the gateway.", file=sys.stderr)


def _parse_expiry(text: str) -> str | int:
    """Returns a Unix time for a duration, and any other text unchanged."""
    if match := re.fullmatch(r"([0-9]{1,9}) ?([smhd])", text.strip()):
        return int(time.time()) + 1 + int(match[1]) * _SECONDS_PER_UNIT[match[2]]
    return text


def _print_toml_key(name: str) -> None:
    from streamweir.settings.accounting import (
        KEY_NAME_HINT,
        KEY_NAME_PATTERN,
        generate_key,
        hash_key,
    )

    if not KEY_NAME_PATTERN.fullmatch(name):
        raise typer.BadParameter(f"{KEY_NAME_HINT}.", param_hint="NAME")
    key = generate_key()
    table = f'"{name}"' if "." in name or "@" in name else name
    # The key goes to stderr, so that `>> streamweir.toml` stores the hash and never the key.
    print(f"The key, shown only this once:\n\n  {key}\n", file=sys.stderr)
    print("It is not in the database: for a stored key, pass --database.", file=sys.stderr)
    print("Add these lines to streamweir.toml. A running gateway reloads it:", file=sys.stderr)
    print(
        f'\n[keys.{table}]\nsha256 = "{hash_key(key.encode())}"\n'
        '# models = ["anthropic/*"]\n'
        "# requests_per_minute = 600\n"
        "# concurrent_streams = 50\n"
        "# usd_per_day = 20"
    )


def _run_operation(
    config_file: Path | None, operation: "Callable[[KeyAdministration], Awaitable[T]]"
) -> T:
    import asyncio

    from streamweir.common.errors import ConfigError, GatewayError
    from streamweir.gateway.key_administration import KeyAdministration
    from streamweir.settings import load_config
    from streamweir.storage.database.drivers import create_driver
    from streamweir.storage.database.engine import open_database
    from streamweir.storage.keys.store import KeyStore

    settings = load_config(config_file).settings

    async def run_with_database() -> T:
        async with open_database(settings) as database:
            return await operation(KeyAdministration(KeyStore(database), settings))

    # A command that runs with other settings than the gateway would use another database.
    print(f"Using the database {create_driver(settings).location}.", file=sys.stderr)
    try:
        return asyncio.run(run_with_database())
    except GatewayError as error:
        raise ConfigError(error.info.message) from None
