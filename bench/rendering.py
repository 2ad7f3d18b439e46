"""Times how `streamweir chat` and the playground render Markdown of two sizes, 1x and 10x.

    python -m bench.rendering [--clients chat playground] [--only TEXT] [--kilobytes 200]
                              [--paced]

A scripted provider sends the whole response at once. `chat` writes to a pseudo-terminal, and its
time is the CPU time of the process, less that for a one-word response. The playground runs in
Chromium, and its time is from the prompt until the last word is in the page. `frame` is the longest
interval between two animation frames meanwhile, which is how long the page ignores its user.

With `--paced`, the response arrives at about 20 KB a second, and the playground's time is the CPU
time of the page's main thread: script, style, layout and paint.
"""

import argparse
import itertools
import os
import pty
import subprocess
import tempfile
import termios
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from playwright.sync_api import Browser

from bench.browser import read_page_cpu_ms, run_chromium, start_cpu_metrics
from bench.harness import BenchError
from bench.table import Table
from tests.support.provider_tool_streams import WEB_CITATION, build_anthropic_body, build_text
from tests.support.response_builders import TextSpec, ThinkingSpec, build_stream_body
from tests.support.server import GATEWAY_COMMAND, GatewayProcess, build_clean_environment
from tests.support.upstream import MockUpstream, Reply

API = "anthropic-messages"
LAST_WORD = "Finis"
PACED_INTERVAL_SECONDS = 0.05
SENTENCE = "Step {0} calls `parse({0})` with a **short** timeout, and then logs what it returned. "
CODE_LINE = '    total += compute(rows[{0}], "label {0}")  # A comment.\n'
TABLE_HEADER = "| Index | Name | Note |\n| --: | --- | --- |\n"
TABLE_ROW = "| {0} | `name_{0}` | A note about the **row** |\n"
SECTION = (
    f"## Part {{0}}\n\n{SENTENCE * 3}\n\n- {SENTENCE}\n- {SENTENCE}\n\n"
    f"```python\n{CODE_LINE * 4}```\n\n{TABLE_HEADER}{TABLE_ROW * 3}\n"
)
MEASURE_SCRIPT = """async (lastWord) => {
    const startedAt = performance.now();
    document.activeElement.form.requestSubmit();
    let [frameAt, maxFrameMs] = [startedAt, 0];
    const isRendered = () => {
        if (!document.getElementById("stop").hidden) return false;
        const message = [...document.querySelectorAll(".assistant-message")].at(-1);
        const blocks = [...(message?.querySelectorAll(".markdown") ?? [])];
        return message?.querySelector("footer")
            && blocks.every((block) => block.lastChild?.textContent.includes(lastWord));
    };
    for (let isLast = false, wasLast = false; !wasLast; ) {
        [wasLast, isLast] = [isLast, isRendered()];
        await new Promise(requestAnimationFrame);
        maxFrameMs = Math.max(maxFrameMs, performance.now() - frameAt);
        frameAt = performance.now();
    }
    return [frameAt - startedAt, maxFrameMs];
}"""


def repeat_template(template: str, size: int) -> list[str]:
    return [template.format(index) for index in range(1, size // len(template.format(1000)) + 1)]


def split_into_deltas(text: str) -> list[str]:
    return [text[offset : offset + 100] for offset in range(0, len(text), 100)]


def create_text_builder(template: str, head: str = "", tail: str = "") -> Callable[[int], bytes]:
    def build_body(size: int) -> bytes:
        text = f"{head}{''.join(repeat_template(template, size))}{tail}\n\n{LAST_WORD}"
        return build_stream_body(API, TextSpec(*split_into_deltas(text)))

    return build_body


def build_thinking_body(size: int) -> bytes:
    deltas = [*repeat_template(f"{SENTENCE * 4}\n\n", size), LAST_WORD]
    return build_stream_body(API, ThinkingSpec(*deltas, signature="c2ln"), TextSpec(LAST_WORD))


def build_cited_body(size: int) -> bytes:
    blocks = [
        build_text(
            text + "\n\n" * (index % 5 == 4), WEB_CITATION | {"url": f"https://a.test/{index}"}
        )
        for index, text in enumerate(repeat_template(SENTENCE, size))
    ]
    return build_anthropic_body([*blocks, build_text(f"\n\n{LAST_WORD}")])


BODY_BUILDERS = {
    "a document": create_text_builder(SECTION),
    "short paragraphs": create_text_builder(f"{SENTENCE}\n\n"),
    "one paragraph": create_text_builder(SENTENCE),
    "one code block": create_text_builder(CODE_LINE, "```python\n", "```"),
    "one list": create_text_builder(f"{{0}}. {SENTENCE}\n"),
    "one table": create_text_builder(TABLE_ROW, TABLE_HEADER),
    "Korean text": create_text_builder("{0}번째 문장은 **아주** 짧습니다. " * 8 + "\n\n"),
    "unclosed markup": create_text_builder("*a [b](c _d ``e ` ![ "),
    "thinking": build_thinking_body,
    "cited sentences": build_cited_body,
}


def build_reply(body: bytes, text_size: int, is_paced: bool) -> Reply:
    if not is_paced:
        return Reply(body)
    step = len(body) * 1000 // text_size
    chunks = (body[offset : offset + step] for offset in range(0, len(body), step))
    return Reply(*(item for chunk in chunks for item in (chunk, PACED_INTERVAL_SECONDS)))


def measure_chat_ms(gateway: GatewayProcess, model: str) -> float:
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 100))
    process = subprocess.Popen(
        [*GATEWAY_COMMAND, "chat", "--url", gateway.url, "--model", model, "Go."],
        cwd=gateway.home,
        env=build_clean_environment(gateway.home, TERM="xterm-256color"),
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    )
    os.close(terminal)
    output = bytearray()
    # On Linux, reading fails with EIO once the process has closed the terminal.
    with os.fdopen(controller, "rb", buffering=0) as reader, suppress(OSError):
        while chunk := reader.read(65536):
            output += chunk
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode or LAST_WORD.encode() not in output:
        raise BenchError(f"chat failed: {bytes(output[-400:])!r}")
    return (usage.ru_utime + usage.ru_stime) * 1e3


def measure_playground_ms(
    browser: Browser, gateway: GatewayProcess, model: str, is_paced: bool
) -> tuple[float, float]:
    """Returns the total time and the longest frame."""
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(gateway.url)
        page.get_by_role("combobox", name="Model").fill(model)
        page.get_by_label("Message", exact=True).fill("Go.")
        session = start_cpu_metrics(page)
        start_cpu_ms = read_page_cpu_ms(session)
        wall_ms, frame_ms = page.evaluate(MEASURE_SCRIPT, LAST_WORD)
        return read_page_cpu_ms(session) - start_cpu_ms if is_paced else wall_ms, frame_ms


def main() -> None:
    clients = ["chat", "playground"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=clients, default=clients)
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    parser.add_argument("--kilobytes", type=int, default=200, help="the larger size")
    parser.add_argument("--paced", action="store_true")
    args = parser.parse_args()
    sizes = [args.kilobytes * 100, args.kilobytes * 1000]
    table = Table(["Client", "Markdown"], [*(f"{size // 1000} KB, ms" for size in sizes), "frame"])
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        upstream = stack.enter_context(closing(MockUpstream()))
        gateway = GatewayProcess(home, upstream.build_providers_toml([API]))
        stack.callback(gateway.stop)
        if "chat" in args.clients:
            model = upstream.add_script(build_stream_body(API, TextSpec(LAST_WORD))).model
            startup_ms = min(measure_chat_ms(gateway, model) for _ in range(2))
            table.print_row(["chat", "start-up"], [startup_ms, None, None])
        if "playground" in args.clients:
            browser = stack.enter_context(run_chromium(home))
        names = [name for name in BODY_BUILDERS if args.only in name]
        for client, name in itertools.product(args.clients, names):
            replies = (build_reply(BODY_BUILDERS[name](size), size, args.paced) for size in sizes)
            models = [upstream.add_script(reply).model for reply in replies]
            if client == "chat":
                times = [measure_chat_ms(gateway, model) - startup_ms for model in models]
                table.print_row([client, name], [*times, None])
            else:
                small, large = (
                    measure_playground_ms(browser, gateway, model, args.paced) for model in models
                )
                table.print_row([client, name], [small[0], *large])


if __name__ == "__main__":
    main()
