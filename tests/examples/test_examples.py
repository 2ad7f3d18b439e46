import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_stream_body
from tests.support.server import build_clean_environment, find_free_port, is_listening
from tests.support.services import require_executable
from tests.support.upstream import Reply, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
KEY = "examples-key-0123456789abcdef"
API = "anthropic-messages"
SPECIAL_CHARACTERS = (
    'a "quote", \\n, $1, \t tab\n\ndata: {"type":"done"} 안녕 \U0001f600 \u2028 end'
)
MARKUP = "<img src=x onerror=alert(1)> stays <b>text</b>"


@pytest.fixture(scope="module")
def page_port():
    return find_free_port()


@pytest.fixture(scope="module")
def keyed_gateway(start_module_gateway, page_port):
    origin = f"http://127.0.0.1:{page_port}"
    return start_module_gateway(STREAMWEIR_API_KEY=KEY, STREAMWEIR_CORS_ORIGINS=origin)


@pytest.fixture(scope="module")
def environment(keyed_gateway, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    variables = {
        "STREAMWEIR_URL": keyed_gateway.url,
        "STREAMWEIR_API_KEY": KEY,
        "LC_ALL": "C.UTF-8",
    }
    return build_clean_environment(home, **variables)


def run_example(command, environment, *arguments):
    return subprocess.run(
        [*command, *arguments],
        cwd=EXAMPLES,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )


@pytest.fixture(scope="module", params=["curl", "node", "go", "java"])
def example_command(request, tmp_path_factory, environment):
    """The command of an example that prints one response. Go and Java are compiled only once."""
    tool, build_directory = require_executable(request.param), tmp_path_factory.mktemp("built")
    if request.param == "go":
        # Compiling the standard library is slow, so Go uses its default build cache.
        variables = {**environment, "HOME": str(Path.home())}
        compiled = run_example(
            [tool, "build", "-o", build_directory / "stream", "stream.go"], variables
        )
        assert compiled.returncode == 0, compiled.stderr
        return [build_directory / "stream"]
    if request.param == "java":
        compiled = run_example(
            [require_executable("javac"), "-d", build_directory, "Stream.java"], environment
        )
        assert compiled.returncode == 0, compiled.stderr
        return [tool, "-cp", build_directory, "Stream"]
    if request.param == "curl":
        require_executable("jq")
        return ["./curl.sh"]
    return [tool, "node.mjs"]


def test_readme_links_every_example():
    linked = re.findall(r"\]\((\w+\.\w+)\)", (EXAMPLES / "README.md").read_text(encoding="utf-8"))
    assert {path.name for path in EXAMPLES.glob("*.*")} - {"README.md"} <= set(linked)


def test_example_runs_without_arguments_or_key(example_command, environment, gateway):
    variables = {**environment, "STREAMWEIR_URL": gateway.url}
    del variables["STREAMWEIR_API_KEY"]
    result = run_example(example_command, variables)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.fullmatch(r"Hello from \w+\.\n", result.stdout)


def test_special_characters_round_trip(example_command, environment):
    result = run_example(example_command, environment, "demo/echo", SPECIAL_CHARACTERS)
    assert (result.returncode, result.stdout) == (0, SPECIAL_CHARACTERS + "\n")


def test_long_response_is_complete_without_control_characters(
    example_command, environment, upstream
):
    text = 'a "line"\n' * 20_000
    script = upstream.add_script(
        build_stream_body(API, ThinkingSpec("hidden"), TextSpec(text, "\x1b[2J\x9b\r\x08!"))
    )
    result = run_example(example_command, environment, script.model, "Go.")
    assert (result.returncode, result.stdout) == (0, text + "[2J!\n")


@pytest.mark.parametrize(
    ("model", "code"), [("demo/fail", "upstream_disconnected"), ("nobody/home", "not_found")]
)
def test_error_code_is_printed_with_nonzero_exit_status(example_command, environment, model, code):
    result = run_example(example_command, environment, model, "Go.")
    assert result.returncode == 1
    assert code in result.stderr


def test_stream_without_terminal_event_fails(example_command, environment, upstream):
    delta = b'data: {"type":"text_delta","contentIndex":0,"delta":"Half"}\n\n'
    upstream.add_script(Reply(delta), name="/cut/v1/stream")
    result = run_example(example_command, {**environment, "STREAMWEIR_URL": f"{upstream.url}/cut"})
    assert (result.returncode, result.stdout) == (1, "Half")


@pytest.mark.parametrize("name", ["tool_loop.py", "agent.py"])
def test_python_example_executes_its_tool(environment, name):
    result = run_example([sys.executable, name], environment)
    assert result.returncode == 0, result.stderr
    assert "The tool answered: 7" in result.stdout


def test_tool_loop_reports_invalid_call_and_stops_at_round_limit(environment, upstream):
    script = upstream.add_script(build_stream_body(API, ToolCallSpec("count_letters", "{}")))
    result = run_example([sys.executable, "tool_loop.py"], environment, script.model)
    assert (result.returncode, len(script.requests)) == (1, 10)
    assert script.requests[1].body["messages"][-1]["content"][0]["is_error"]


@contextmanager
def open_served_page(arguments, port, environment, browser):
    command = [sys.executable, *arguments, str(port)]
    with subprocess.Popen(command, cwd=EXAMPLES, env=environment) as server:
        try:
            wait_until(lambda: is_listening(port), 60)
            with browser.new_page(base_url=f"http://127.0.0.1:{port}") as page:
                yield page
        finally:
            server.terminate()


def submit_prompt(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button").click()
    page.wait_for_selector("#state:not(:empty)")
    return page.text_content("#answer"), page.text_content("#state")


def test_eventsource_page_shows_text_and_errors(browser, start_gateway, environment):
    port, serve = find_free_port(), ["-m", "http.server", "--bind", "127.0.0.1"]
    gateway = start_gateway(STREAMWEIR_CORS_ORIGINS=f"http://127.0.0.1:{port}")
    with open_served_page(serve, port, environment, browser) as page:
        page.goto("/eventsource.html")
        page.get_by_label("Gateway").fill(gateway.url)
        assert submit_prompt(page, MARKUP) == (MARKUP, "Done.")
        page.get_by_label("Model").fill("nobody/home")
        assert "nobody" in submit_prompt(page, "Hello.")[1]


def test_backend_page_streams_without_api_key(browser, environment, page_port, keyed_gateway):
    with open_served_page(["backend.py"], page_port, environment, browser) as page:
        requests = []
        page.on("request", lambda request: requests.append(request))
        page.goto("/")
        assert submit_prompt(page, MARKUP) == (MARKUP, "Done.")
        assert requests[-1].url.startswith(f"{keyed_gateway.url}/v1/stream?id=")
        assert not [request for request in requests if KEY in f"{request.url} {request.headers}"]
        assert page.request.post("/", data="From another site.").status == 403
