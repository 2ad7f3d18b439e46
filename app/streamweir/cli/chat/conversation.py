"""The implementation of `streamweir chat`: a single response, or an interactive conversation."""

import os
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from streamweir.cli.chat.display import Display, PlainDisplay, print_notice
from streamweir.client import Client, ConnectionFailedError, RefusedError, StreamweirError
from streamweir.common.errors import ConfigError
from streamweir.stream import File, Message, UserMessage

# The default model is free, so that the user incurs no cost without choosing a model.
_FREE_MODEL: Final = "demo/echo"
_MAX_LISTED_MODELS: Final = 40
_PASTE_GAP_SECONDS: Final = 0.02
_COMMAND_HELP: Final = (
    "/model NAME switches, /models WORD searches, /new clears the history, Ctrl-D exits."
)
_EXIT_FAILURE, _EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 1, 130, 141


def run_chat(
    url: str | None, model: str | None, prompt: str, fields: dict[str, Any], output_directory: Path
) -> int:
    """Returns the exit status."""
    try:
        client = Client(url)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    _install_exit_signal_handlers()
    try:
        with client:
            conversation = ChatConversation(client, model or _FREE_MODEL, fields, output_directory)
            return conversation.run(prompt, bool(model))
    except StreamweirError as error:
        _print_error(error)
        return _EXIT_FAILURE
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except OSError as error:
        # Otherwise Python would report the error again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _EXIT_BROKEN_PIPE
        print_notice(f"streamweir: {error.strerror}.", color="red")
        return _EXIT_FAILURE


class ChatConversation:
    def __init__(
        self, client: Client, model: str, fields: dict[str, Any], output_directory: Path
    ) -> None:
        self._output_directory = output_directory
        self._client = client
        self._model = model
        self._fields = fields
        self._messages: list[Message] = []

    def run(self, prompt: str, is_model_explicit: bool) -> int:
        # A service may be started with no standard input at all.
        if sys.stdin is None or not sys.stdin.isatty():
            input_bytes = sys.stdin.buffer.read() if sys.stdin else b""
            piped_text = input_bytes.decode("utf-8-sig", "replace").rstrip("\r\n")
            prompt = "\n\n".join(filter(None, (piped_text, prompt)))
            if not prompt.strip():
                raise ConfigError("There is no prompt: give one as an argument or as input.")
        if not prompt or not is_model_explicit:
            # This also detects an unreachable gateway or an invalid key before any input.
            models = self._fetch_model_ids()
            if not is_model_explicit:
                _print_default_model_notice(models)
        if prompt:
            return self._send_prompt(prompt)
        self._run_interactive_loop()
        return 0

    def _run_interactive_loop(self) -> None:
        _enable_line_editing()
        print_notice(f"Talking to {self._model}.\n{_COMMAND_HELP}")
        while True:
            try:
                line = _read_line()
                if line in ("/exit", "/quit"):
                    return
                if line:
                    self._handle_line(line)
            except EOFError:
                print_notice("")
                return
            except KeyboardInterrupt:
                print_notice("")
            except StreamweirError as error:
                _print_error(error)

    def _handle_line(self, line: str) -> None:
        match line.split():
            case ["/model", name]:
                self._model = name
                print_notice(f"Talking to {name}.")
            case ["/models", *words]:
                models = self._fetch_model_ids()
                matches = [model for model in models if all(word in model for word in words)]
                print_notice(_format_model_list(matches))
            case ["/new"]:
                self._messages.clear()
                print_notice("The history is cleared.")
            case [word] if word.startswith("/") and word[1:].isalpha():
                print_notice(f"Talking to {self._model}.\n{_COMMAND_HELP}")
            case _:
                self._send_prompt(line)

    def _send_prompt(self, prompt: str) -> int:
        messages = [*self._messages, UserMessage(content=prompt)]
        stream = self._client.stream(self._model, messages=messages, **self._fields)
        try:
            with stream, _create_display(self._output_directory) as display:
                for event in stream:
                    display.show_event(event)
        except KeyboardInterrupt:
            print_notice("Stopped.")
            return _EXIT_INTERRUPTED
        finally:
            # Keep a partial response in the history, so that the user can ask to continue it.
            if stream.text or any(isinstance(block, File) for block in stream.message.content):
                self._messages = [*messages, stream.message]
        display.show_summary(stream.result())
        if stream.error:
            _print_error(StreamweirError(stream.error))
        return _EXIT_FAILURE if stream.error else 0

    def _fetch_model_ids(self) -> list[str]:
        return [model.id for model in self._client.models()]


def _create_display(output_directory: Path) -> Display:
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return PlainDisplay(output_directory)
    from streamweir.cli.chat.terminal import TerminalDisplay

    return TerminalDisplay(output_directory)


def _print_default_model_notice(models: list[str]) -> None:
    if _FREE_MODEL not in models:
        raise ConfigError(f"Choose a model with --model:\n{_format_model_list(models)}")
    example = next((name for name in models if not name.startswith("demo/")), "PROVIDER/MODEL")
    print_notice(f"{_FREE_MODEL} only repeats the prompt. For a real model, add --model {example}")


def _format_model_list(models: list[str]) -> str:
    omitted_count = len(models) - _MAX_LISTED_MODELS
    return (
        "\n".join(models[:_MAX_LISTED_MODELS] + [f"and {omitted_count} more"] * (omitted_count > 0))
        or "No models."
    )


def _print_error(error: StreamweirError) -> None:
    lines = [f"streamweir: {error}"]
    if isinstance(error, ConnectionFailedError) and not error.was_sent:
        lines.append("Start a gateway with `streamweir serve`, or name one with --url.")
    elif isinstance(error, RefusedError) and error.status == 401:
        lines.append("Put the gateway's key in the environment, as STREAMWEIR_API_KEY.")
    print_notice("\n".join(lines), color="red")


def _read_line() -> str:
    if sys.stdout.isatty():
        lines = [input("\n> ")]
    else:
        print("> ", end="", file=sys.stderr, flush=True)
        lines = [input()]
    # libedit, which macOS and some builds of Python use for `readline`, has no bracketed paste.
    while _has_pending_input():
        lines.append(input())
    return "\n".join(lines).strip()


def _has_pending_input() -> bool:
    """Whether more input follows a line break faster than a person types."""
    readline = sys.modules.get("readline")
    if readline is None or "libedit" not in str(readline.__doc__):
        return False
    return bool(select.select([sys.stdin], [], [], _PASTE_GAP_SECONDS)[0])


def _enable_line_editing() -> None:
    with suppress(ImportError):
        import readline

        # Without bracketed paste, each pasted line would be sent and billed as a separate message.
        readline.parse_and_bind("set enable-bracketed-paste on")


def _install_exit_signal_handlers() -> None:
    """The default action skips cleanup, so the generation would run for its grace period."""
    for signal_number in signal.Signals:
        if (
            signal_number.name in ("SIGTERM", "SIGHUP")
            and signal.getsignal(signal_number) == signal.SIG_DFL
        ):
            signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
