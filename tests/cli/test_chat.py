import os
import pty
import random
import re
import select
import signal
import subprocess
import termios
import threading
from contextlib import suppress
from pathlib import Path

import pyte
import pytest

from streamweir.cli.chat.markdown_splitter import (
    MAX_CHUNK_CHARS,
    MAX_PENDING_CHARS,
    MarkdownSplitter,
)
from tests.support.response_builders import TextSpec, ThinkingSpec, build_frames, build_stream_body
from tests.support.server import (
    GATEWAY_COMMAND,
    build_clean_environment,
    find_free_port,
    run_command,
)
from tests.support.upstream import HANG, Reply, build_error_reply, wait_until

API = "anthropic-messages"
CONTROL_SEQUENCES = (
    "a\x1b",
    "]0;title\x07 b\x9b2J c\x1b[",
    "2J\r\x08\n\n&#27;[2J &#13; &#12; &#x9b; [link](http://x/\x1b]8;;&#27;) ",
    "<http://x/%1b%5b2J%07%c2%9b>\n\n```\n\x1bc\n```\n\nend",
)


@pytest.fixture
def run_chat(gateway, tmp_path):
    def run(*arguments, stdin=""):
        return run_command(tmp_path, "chat", *arguments, stdin=stdin, STREAMWEIR_URL=gateway.url)

    return run


@pytest.fixture
def start_chat(gateway, tmp_path):
    started = []

    def start(*arguments, **pipes):
        environment = build_clean_environment(tmp_path, TERM="xterm-256color", LC_ALL="C.UTF-8")
        command = [*GATEWAY_COMMAND, "chat", "--url", gateway.url, *arguments]
        pipes = {"stdin": subprocess.DEVNULL, **pipes}
        started.append(subprocess.Popen(command, env=environment, cwd=tmp_path, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


class Terminal:
    """Runs `chat` on an 80x24 pseudo-terminal, and emulates the screen."""

    def __init__(self, start_chat, *arguments):
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (24, 80))
        self.process = start_chat(*arguments, stdin=slave, stdout=slave, stderr=slave)
        os.close(slave)
        self.screen = pyte.HistoryScreen(80, 24, history=100_000)
        self._stream = pyte.ByteStream(self.screen)
        self.raw = b""

    def type_text(self, text):
        os.write(self._master, text.encode())

    def read_screen(self):
        with suppress(OSError):
            while select.select([self._master], [], [], 0)[0]:
                data = os.read(self._master, 65536)
                self.raw += data
                self._stream.feed(data)
        scrollback = ["".join(line[x].data for x in range(80)) for line in self.screen.history.top]
        return "\n".join(line.rstrip() for line in [*scrollback, *self.screen.display]).strip()

    def wait_for_pattern(self, pattern):
        wait_until(lambda: re.search(pattern, self.read_screen(), re.DOTALL), 60)

    def submit_line(self, text):
        self.wait_for_pattern(r">$")
        self.type_text(f"{text}\r")

    def submit_paste(self, text):
        """A terminal brackets a paste only if the program has asked for it."""
        self.wait_for_pattern(r">$")
        self.submit_line(f"\x1b[200~{text}\x1b[201~" if b"\x1b[?2004h" in self.raw else text)

    def wait_for_exit(self):
        wait_until(lambda: (self.read_screen(), self.process.poll())[1] is not None, 120)
        return self.read_screen()


@pytest.fixture
def open_terminal(start_chat):
    return lambda *arguments: Terminal(start_chat, *arguments)


def test_piped_mode_reads_stdin_and_writes_only_text(run_chat, upstream):
    script = upstream.add_script(
        build_stream_body(API, ThinkingSpec("Hm."), TextSpec("**안녕**", " there"))
    )
    result = run_chat("-m", script.model, "--system", "Be brief.", "sum", "up", stdin="a file\n")
    assert (result.returncode, result.stdout, result.stderr) == (0, "**안녕** there\n", "")
    assert "a file\\n\\nsum up" in str(script.requests[0].body["messages"])
    assert "Be brief." in str(script.requests[0].body["system"])


def test_default_model_is_free_and_prints_notice(run_chat):
    result = run_chat("Hello.")
    assert (result.returncode, result.stdout) == (0, "Hello.\n")
    assert "--model" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "expected_message"),
    [
        (["-m", "demo/fail", "Go."], 1, "streamweir: "),
        (["-m", "nobody/home", "Go."], 1, "nobody"),
        (["-m", "demo/echo", "--reasoning", "hgih", "Go."], 1, "high"),
        (["-m", "demo/echo", "--max-tokens", "1", "Go on."], 0, "token limit"),
        (["--url", f"127.0.0.1:{find_free_port()}", "Go."], 1, "streamweir serve"),
        (["--url", "ftp://127.0.0.1", "Go."], 2, "URL"),
        ([], 2, "no prompt"),
    ],
)
def test_errors_have_message_and_exit_status(run_chat, arguments, status, expected_message):
    result = run_chat(*arguments)
    assert result.returncode == status
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr


def test_control_characters_are_stripped_from_pipe(run_chat, upstream):
    result = run_chat(
        "-m", upstream.add_script(build_stream_body(API, TextSpec(*CONTROL_SEQUENCES))).model, "Go."
    )
    assert result.stdout.endswith("end\n")
    assert result.stdout.replace("\n", "").isprintable()


def test_control_characters_are_stripped_from_terminal(open_terminal, upstream):
    script = upstream.add_script(
        build_stream_body(API, ThinkingSpec(*CONTROL_SEQUENCES), TextSpec(*CONTROL_SEQUENCES)),
        build_error_reply(400, {"error": {"message": "".join(CONTROL_SEQUENCES)}}),
    )
    for _ in script.replies:
        screen = open_terminal("-m", script.model, "Go.")
        assert "title" in screen.wait_for_exit()
        renderer_sequences = r"\x1b\[[\d;]*m|\r\x1b\[2K|\x1b\[1A\x1b\[2K|\r\n"
        assert re.sub(renderer_sequences, "", screen.raw.decode()).isprintable()


def test_markdown_is_rendered_before_response_ends(open_terminal, upstream):
    release = threading.Event()
    chunks = build_frames(
        API, ThinkingSpec("Hm."), TextSpec("Some **bold** List<T>", "\n\n- one\n- two")
    )
    screen = open_terminal(
        "-m", upstream.add_script(Reply(*chunks[:6], release, *chunks[6:])).model, "Go."
    )
    screen.wait_for_pattern("Some bold List<T>")
    release.set()
    *lines, usage = screen.wait_for_exit().split("\n")
    assert lines == ["Hm.", "", "Some bold List<T>", "", " • one", " • two", ""]
    assert "12 in · 34 out" in usage
    assert screen.screen.buffer[2][5].bold
    assert b"\x1b[2;3mHm." in screen.raw


def repeat_template(template, count=400):
    return "".join(template.format(index) for index in range(1, count + 1))


LONG_BLOCKS = {
    "paragraph": repeat_template("w{}w and more words "),
    "code": "```python\n" + repeat_template("# w{}w = 1 + 2\n") + "```\n",
    "list": repeat_template("{0}. w{0}w is an item\n"),
    "code in a list": "1. Run:\n   ```\n" + repeat_template("   # w{}w = 1 + 2\n") + "   ```\n",
    "table": "| a | b |\n| - | - |\n" + repeat_template("| w{}w | a cell |\n"),
}


@pytest.mark.parametrize("kind", LONG_BLOCKS)
def test_block_taller_than_screen_is_rendered_exactly_once(open_terminal, upstream, kind):
    text = f"{LONG_BLOCKS[kind]}\n\nThe **end**."
    chunks = build_frames(
        API, TextSpec(*(text[offset : offset + 700] for offset in range(0, len(text), 700)))
    )
    script = upstream.add_script(Reply(*(step for chunk in chunks for step in (chunk, 0.03))))
    screen_text = open_terminal("-m", script.model, "Go.").wait_for_exit()
    assert re.findall(r"w(\d+)w", screen_text) == [str(index) for index in range(1, 401)]
    assert screen_text.count("#") == text.count("#")
    assert "\nThe end." in screen_text
    assert not {"`", "|"} & set(screen_text)


def test_table_is_aligned_and_wide_table_keeps_all_text(open_terminal, upstream):
    small = "| a | 한글 | n |\n|-|:-:|-:|\n| **one** | x | 1 |\n| | | 200 | \n"
    wide = f"| a | b |\n|-|-|\n| {'y' * 200} | {'z ' * 90} |\n"
    many = f"{'| qqqqqq ' * 30}|\n{'|-' * 30}|\n"
    script = upstream.add_script(build_stream_body(API, TextSpec(f"{small}\n{wide}\n{many}")))
    screen_text = open_terminal("-m", script.model, "Go.").wait_for_exit().rpartition("\n")[0]
    head = ["a    한글    n", "───  ────  ───", "one   x      1", "           200"]
    assert screen_text.split("\n")[:4] == head
    assert [screen_text.count(letter) for letter in "yzq"] == [200, 90, 180]


@pytest.mark.parametrize("seed", range(8))
def test_splitter_bounds_pending_text_and_preserves_content(seed):
    rng = random.Random(seed)
    fragments = ["\n", "\n\n", "\n```\n", "\n- ", "\n> ", "\n|a|\n|-|\n", " ", "x" * 3000]
    weights = [rng.random() ** 8 for _ in fragments]
    text = "".join(f"{rng.choices(fragments, weights)[0]}é" for _ in range(3000))[:100_000]
    splitter, sections, offset = MarkdownSplitter(), [], 0
    while offset < len(text):
        chunk = text[offset : (offset := offset + rng.randint(1, MAX_CHUNK_CHARS))]
        sections += filter(None, [splitter.feed(chunk)])
        assert len(splitter.pending.text) <= MAX_PENDING_CHARS + 2 * MAX_CHUNK_CHARS
    combined_text = "".join(section.text for section in [*sections, splitter.pending])
    assert text.count("é") <= combined_text.count("é")
    assert len(combined_text) <= 2 * len(text)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_cancels_generation(start_chat, upstream, signal_number):
    script = upstream.add_script(Reply(*build_frames(API, TextSpec("Half"))[:3], HANG))
    process = start_chat("-m", script.model, "Go.", stdout=subprocess.PIPE)
    assert process.stdout.read(4) == b"Half"
    process.send_signal(signal_number)
    assert process.wait(30) == 128 + signal_number
    assert script.requests[0].disconnect_event.wait(15)


def test_closed_pipe_cancels_without_error_output(start_chat, upstream):
    release, chunks = threading.Event(), build_frames(API, TextSpec("Half", "more"))
    script = upstream.add_script(Reply(*chunks[:3], release, chunks[3], HANG))
    process = start_chat("-m", script.model, "Go.", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.read(4)
    process.stdout.close()
    release.set()
    assert (process.stderr.read(), process.wait(30)) == (b"", 141)
    assert script.requests[0].disconnect_event.wait(15)


def test_closed_stdin_and_full_disk_print_no_traceback(start_chat):
    with Path("/dev/full").open("wb") as full:
        process = start_chat(
            "-m",
            "demo/echo",
            "Hi",
            stdout=full,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: os.close(0),
        )
    assert (process.stderr.read(), process.wait(30)) == (
        b"streamweir: No space left on device.\n",
        1,
    )


def test_conversation_keeps_history_after_sigint_and_errors(open_terminal, upstream):
    first = upstream.add_script(Reply(*build_frames(API, TextSpec("Half"))[:3], HANG))
    second = upstream.add_script(build_stream_body(API, TextSpec("Whole")))
    screen = open_terminal("-m", first.model)
    screen.submit_paste("one\rpaste")
    screen.wait_for_pattern("Half")
    screen.process.send_signal(signal.SIGINT)
    for line, expected_pattern in [
        ("/model nobody/home", "to nobody/home"),
        ("lost", "streamweir: "),
        (f"/model {second.model}", f"to {second.model}"),
        ("two", "Whole"),
        ("/new", "history is cleared"),
        ("three", "Whole.*Whole"),
    ]:
        screen.submit_line(line)
        screen.wait_for_pattern(expected_pattern)
    screen.submit_line("/exit")
    screen.wait_for_exit()
    assert screen.process.returncode == 0
    assert first.requests[0].disconnect_event.wait(15)
    sent = [
        re.findall(r"one\\npaste|Half|lost|two|three", str(request.body))
        for request in second.requests
    ]
    assert sent == [["one\\npaste", "Half", "two"], ["three"]]


def test_terminal_shows_search_steps_markers_and_sources(open_terminal):
    screen = open_terminal("-m", "demo/search", "What is a **weir**?").wait_for_exit()
    assert screen.startswith("Web search: What is a **weir**?\n  3 sources\n\nThis demo")
    assert "a river's level[1], and that" in " ".join(screen.split())
    assert "\n\nSources:\n[1] What a weir does https://example.com/weirs\n[2] " in screen
