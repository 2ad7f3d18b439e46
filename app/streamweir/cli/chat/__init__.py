"""The options of `streamweir chat`. The implementation is imported only when it runs."""

from pathlib import Path
from typing import Annotated

import typer


def start_chat(
    prompt: Annotated[
        list[str] | None,
        typer.Argument(help="Appended to standard input. With neither, a conversation starts."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            envvar="STREAMWEIR_CHAT_MODEL",
            help="provider/model, or an alias. Default: demo/echo, which is free.",
        ),
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Default: STREAMWEIR_URL, or http://127.0.0.1:8000.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    reasoning: Annotated[
        str | None, typer.Option(help="off, minimal, low, medium, high, xhigh or max.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Limit for one response.")] = None,
    search: Annotated[bool, typer.Option("--search", help="Allow web searches.")] = False,
    fetch: Annotated[bool, typer.Option("--fetch", help="Allow fetching web pages.")] = False,
    code: Annotated[
        bool, typer.Option("--code", help="Allow running code at the provider.")
    ] = False,
    images: Annotated[bool, typer.Option("--images", help="Allow generating images.")] = False,
    recover: Annotated[
        bool, typer.Option("--recover", help="Continue a response after the provider fails in it.")
    ] = False,
    output_directory: Annotated[
        Path, typer.Option(file_okay=False, help="Where the files of a response are saved.")
    ] = Path(),
) -> None:
    """Talk to a model through a running gateway. Its key comes from STREAMWEIR_API_KEY."""
    from streamweir.cli.chat.conversation import run_chat

    tools = {
        "webSearch": search,
        "webFetch": fetch,
        "codeExecution": code,
        "imageGeneration": images,
    }
    fields = {
        "system_prompt": system,
        "reasoning": reasoning,
        "max_tokens": max_tokens,
        "provider_tools": [{"type": name} for name, is_on in tools.items() if is_on] or None,
        "recovery": "continue" if recover else None,
    }
    raise typer.Exit(run_chat(url, model, " ".join(prompt or ()), fields, output_directory))
