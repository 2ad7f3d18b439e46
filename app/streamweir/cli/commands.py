"""The `streamweir` command. Each subcommand imports what it needs only when it runs."""

import sys
from typing import Annotated

import typer

from streamweir import __version__
from streamweir.cli.chat import start_chat
from streamweir.cli.keys import ConfigFile, keys_app

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    # Typer's tracebacks would print local variables, which may hold API keys.
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"streamweir {__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Stream any model's response as server-sent events in one format."""


@app.command("serve")
def serve_gateway(
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000. 0 selects a free port.")] = None,
    config: ConfigFile = None,
    workers: Annotated[int | None, typer.Option(help="More than one needs valkey_url.")] = None,
) -> None:
    """Run the gateway."""
    from streamweir.server.imports import tune_imports

    with tune_imports():
        from streamweir.server.runner import run_server
        from streamweir.settings import load_config

    run_server(load_config(config, host=host, port=port, workers=workers))


app.command("chat")(start_chat)


@app.command("check")
def check_config(config: ConfigFile = None) -> None:
    """Show the effective configuration, and try each provider without spending anything."""
    import asyncio

    from streamweir.cli.diagnostics import run_diagnostics
    from streamweir.settings import load_config

    if not asyncio.run(run_diagnostics(load_config(config))):
        raise typer.Exit(1)


app.add_typer(keys_app, name="keys")


def run_command() -> None:
    try:
        app(prog_name="streamweir")
    except Exception as error:
        # Imported here, because it loads the wire types, which `--help` does not need.
        from streamweir.common.errors import ConfigError

        if not isinstance(error, ConfigError):
            raise
        print(f"streamweir: {error}", file=sys.stderr)
        sys.exit(2)
