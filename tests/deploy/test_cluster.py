"""Replicas, Redis and PostgreSQL as plain processes, behind the nginx.conf that is shipped."""

import itertools
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx2
import pytest

from tests.support.deployment_files import DEPLOY_DIRECTORY
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import (
    TextSpec,
    build_frames,
    build_stream_body,
    encode_named_frame,
)
from tests.support.server import (
    GatewayProcess,
    build_request,
    find_free_port,
    is_listening,
    iter_frames,
    parse_events,
    read_until,
)
from tests.support.services import RedisServer, require_executable
from tests.support.upstream import APIS, DROP, HANG, MockUpstream, Reply, wait_until

KEY = "a-key-behind-the-proxy"
WORDS = ("One", " two", " three")
FRAMES = build_frames(APIS[0], TextSpec(*WORDS))


def build_nginx_config(port, replica_ports):
    """Return the shipped nginx.conf with only its addresses and its probe's timeout changed."""
    text = (DEPLOY_DIRECTORY / "nginx.conf").read_text()
    servers = (f"server 127.0.0.1:{replica_port} max_fails=0;" for replica_port in replica_ports)
    for original, replacement in {
        "listen 8000;": f"listen 127.0.0.1:{port};",
        "server gateway:8000 resolve max_fails=0;": "".join(servers),
        "resolver 127.0.0.11 valid=1s ipv6=off;": "",
        # On a loaded machine, a healthy replica can take longer than this to answer the probe.
        "proxy_read_timeout 2s;": "proxy_read_timeout 30s;",
    }.items():
        assert original in text
        text = text.replace(original, replacement)
    return text


@contextmanager
def run_proxy(replica_ports, home):
    """Run nginx with its log in `home / "log"`, and yield an HTTP client for it."""
    port, config_file = find_free_port(), home / "nginx.conf"
    config_file.write_text(build_nginx_config(port, replica_ports))
    command = [
        require_executable("nginx", directories=["/usr/sbin"]),
        "-p",
        home,
        "-c",
        config_file,
    ]
    with (home / "log").open("ab") as log:
        # Under root, nginx workers would otherwise run as a user who cannot access `home`.
        nginx = subprocess.Popen([*command, "-g", "user root;"], stdout=log, stderr=log)
    try:
        wait_until(lambda: nginx.poll() is not None or is_listening(port))
        assert nginx.poll() is None, (home / "log").read_text()
        url, headers = f"http://127.0.0.1:{port}", {"x-api-key": KEY}
        with httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
            yield client
    finally:
        nginx.terminate()
        nginx.wait()


class Cluster:
    def __init__(self, stack, tmp_path_factory, config, database_url):
        redis = RedisServer()
        stack.callback(redis.stop)
        self._stack, self._tmp_path_factory, self._config = stack, tmp_path_factory, config
        self._variables = {
            "STREAMWEIR_API_KEY": KEY,
            "STREAMWEIR_VALKEY_URL": redis.url,
            "STREAMWEIR_DATABASE_URL": database_url,
        }
        # Concurrently and on an empty database, as Compose starts them.
        with ThreadPoolExecutor() as pool:
            self.replicas = list(pool.map(self.start_replica, (find_free_port(), find_free_port())))
        ports = [replica.port for replica in self.replicas]
        self.http = stack.enter_context(run_proxy(ports, tmp_path_factory.mktemp("proxy")))

    def start_replica(self, port):
        home = self._tmp_path_factory.mktemp("replica")
        replica = GatewayProcess(home, self._config, port=port, **self._variables)
        self._stack.callback(replica.stop)
        return replica

    def restart_replica(self, index):
        """Wait for a terminated replica to exit, and start a new one on its port."""
        old = self.replicas[index]
        status = old.process.wait(60)
        self.replicas[index] = self.start_replica(old.port)
        assert (status, "Traceback" in old.output) == (0, False), old.output


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, upstream, postgres):
    config = f"[retry]\nmax_attempts = 1\n{upstream.build_providers_toml()}"
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory, config, postgres.create_database())


@pytest.mark.parametrize(
    "path", ["/admin/keys", "/%61dmin/keys", "/v1/%2E%2E/admin/keys", "/admin%2Fkeys", "/console"]
)
def test_the_public_port_hides_the_admin_routes_and_the_console(cluster, path):
    response = cluster.http.get(path)
    assert response.status_code == 404
    assert "This port of the proxy" in response.json()["error"]["message"]


def test_each_delta_arrives_before_the_provider_sends_the_next(cluster, upstream):
    resume_events = [threading.Event() for _ in WORDS]
    paused_steps = itertools.chain(*zip(FRAMES[2:5], resume_events, strict=True))
    script = upstream.add_script(Reply(*FRAMES[:2], *paused_steps, *FRAMES[5:]))

    with cluster.http.stream("POST", "/v1/stream", json=build_request(script.model)) as response:
        frames = iter_frames(response)
        for word, resume_event in zip(WORDS, resume_events, strict=True):
            assert read_until(frames, "text_delta")[-1][1]["delta"] == word
            resume_event.set()
        read_until(frames, "done")


def test_client_disconnect_closes_the_upstream_request(cluster, upstream):
    script = upstream.add_script(Reply(*FRAMES[:3], threading.Event()))

    with cluster.http.stream("POST", "/v1/stream", json=build_request(script.model)) as response:
        read_until(iter_frames(response), "text_delta")

    assert script.requests[0].disconnect_event.wait(15)


def test_a_large_body_and_a_long_query_pass(cluster, upstream):
    script = upstream.add_script(build_stream_body(APIS[0], TextSpec("Yes")))

    post_response = cluster.http.post(
        "/v1/stream", json=build_request(script.model, prompt="a " * 2**21)
    )
    get_response = cluster.http.get(
        "/v1/stream", params=build_request(script.model, prompt="a" * 30_000)
    )

    assert [
        parse_events(response.content)[-1]["type"] for response in (post_response, get_response)
    ] == ["done", "done"]


@pytest.mark.parametrize("path", ["/v1/complete", "/v1/chat/completions", "/v1/messages"])
def test_a_billed_503_is_not_sent_to_another_replica(cluster, upstream, path):
    error = encode_named_frame("error", error={"type": "overloaded_error", "message": "Overloaded"})
    script = upstream.add_script(Reply(*FRAMES[:3], error))
    body = build_request(script.model, messages=[{"role": "user", "content": "Hi"}])
    limit = {"max_tokens": 100} if path == "/v1/messages" else {}

    response = cluster.http.post(path, json=body | limit)

    assert response.status_code in (503, 529)
    assert "Overloaded" in response.text
    assert len(script.requests) == 1


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_request_is_not_sent_again_after_its_replica_disconnects(upstream, tmp_path, method):
    upstream.add_script(b"{}", name="/readyz")
    script = upstream.add_script(Reply(before_headers=DROP), name="/v1/stream")

    with run_proxy([upstream.server_port] * 2, tmp_path) as http:
        response = http.request(method, "/v1/stream", params=build_request("demo/echo"))

    assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
    assert len(script.requests) == 1


def test_rejection_after_a_successful_probe_fails_over(start_gateway, upstream, tmp_path):
    replicas = [start_gateway("limits.open_streams = 1", STREAMWEIR_API_KEY=KEY) for _ in range(2)]
    endless_model, headers = upstream.add_script(Reply(HANG)).model, {"x-api-key": KEY}
    script = upstream.add_script(Reply(*FRAMES))
    request_functions = (stream_with_post, stream_with_get, request_completion) * 2

    with (
        run_proxy([replica.port for replica in replicas], tmp_path) as http,
        replicas[0].open_stream(endless_model, headers),
    ):
        messages = [send_request(http, script.model) for send_request in request_functions]
        large = http.post("/v1/complete", json=build_request(script.model, prompt="a " * 2**19))
        with replicas[1].open_stream(endless_model, headers):
            rejected_response = http.post("/v1/stream", json=build_request(script.model))

    assert {get_message_text(message) for message in [*messages, large.json()]} == {"".join(WORDS)}
    assert len(script.requests) == len(request_functions) + 1
    assert (rejected_response.status_code, rejected_response.headers["retry-after"]) == (503, "1")
    assert "limits.open_streams" in rejected_response.json()["error"]["message"]


def test_a_request_goes_to_another_replica_if_it_cannot_connect(cluster, upstream, tmp_path):
    exiting_replica = MockUpstream()
    probes = exiting_replica.add_script(b"{}", name="/readyz")
    script = upstream.add_script(Reply(*FRAMES))
    body = json.dumps(build_request(script.model)).encode()

    def upload_body():
        # nginx probes before it reads the body, and connects after.
        yield body[:1]
        probes.wait_for_request()
        exiting_replica.close()
        yield body[1:]

    with run_proxy([exiting_replica.server_port, cluster.replicas[0].port], tmp_path) as http:
        response = http.post("/v1/complete", content=upload_body())

    assert (get_message_text(response.json()), len(script.requests)) == ("".join(WORDS), 1)


def test_the_accept_header_of_a_request_with_a_key_reaches_the_replica(cluster):
    query = build_request("demo/echo", format="chunks")

    response = cluster.http.get("/v1/stream", params=query, headers={"accept": "text/event-stream"})

    assert response.content.startswith(f"id: {response.headers['x-stream-id']}:0\n\n".encode())


def test_error_without_replicas_is_json_and_the_log_omits_the_query(tmp_path):
    with run_proxy([find_free_port(), find_free_port()], tmp_path) as http:
        response = http.get("/v1/stream?prompt=private&token=private")
        too_large = http.post("/v1/stream", content=bytes(2**26 + 1))

    assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
    assert (too_large.status_code, too_large.json()["error"]["code"]) == (413, "too_large")
    log = (tmp_path / "log").read_text()
    assert '"status":503' in log
    assert "private" not in log
    assert KEY not in log


def test_draining_replica_keeps_its_readers_and_new_readers_fail_over(cluster, upstream):
    resume_event = threading.Event()
    script = upstream.add_script(Reply(*FRAMES[:3], resume_event, *FRAMES[3:]))
    owner, draining_replica = cluster.replicas
    url = owner.post(script.model, "/v1/streams", {"x-api-key": KEY}).json()["url"]

    with ExitStack() as stack:
        stack.callback(cluster.restart_replica, 1)
        responses = [stack.enter_context(draining_replica.http.stream("GET", url))]
        draining_replica.process.terminate()
        wait_until(lambda: draining_replica.http.get("/readyz").status_code == 503)
        # Longer than a replica takes to exit if no reader delays its drain.
        time.sleep(4)
        rejected_response = draining_replica.http.get(url)
        responses += [stack.enter_context(cluster.http.stream("GET", url)) for _ in range(2)]
        resume_event.set()
        terminals = [assert_event_grammar(parse_events(response.read())) for response in responses]

    assert rejected_response.status_code == 503
    assert [get_message_text(terminal["message"]) for terminal in terminals] == ["".join(WORDS)] * 3


def stream_with_post(http, model):
    response = http.post("/v1/stream", json=build_request(model)).raise_for_status()
    return assert_event_grammar(parse_events(response.content))["message"]


def stream_with_get(http, model):
    accept = {"accept": "text/event-stream"}
    response = http.get("/v1/stream", params=build_request(model), headers=accept)
    return assert_event_grammar(parse_events(response.content))["message"]


def stream_with_url(http, model):
    url = http.post("/v1/streams", json=build_request(model)).raise_for_status().json()["url"]
    return assert_event_grammar(parse_events(http.get(url).raise_for_status().content))["message"]


def request_completion(http, model):
    return http.post("/v1/complete", json=build_request(model)).raise_for_status().json()


def test_a_rolling_restart_under_load_loses_nothing_and_bills_nothing_twice(cluster, upstream):
    script = upstream.add_script(Reply(*FRAMES[:3], 0.3, FRAMES[3], 0.3, *FRAMES[4:]))
    request_functions, messages, stop_event = (
        (stream_with_post, stream_with_get, stream_with_url, request_completion) * 4,
        [],
        threading.Event(),
    )

    def send_requests(send_request):
        while not stop_event.is_set():
            messages.append(send_request(cluster.http, script.model))

    def wait_for_more_messages():
        expected_count = len(messages) + 2 * len(request_functions)
        wait_until(
            lambda: len(messages) >= expected_count or any(client.done() for client in clients), 60
        )

    with ThreadPoolExecutor(len(request_functions)) as pool:
        clients = [pool.submit(send_requests, send_request) for send_request in request_functions]
        try:
            for index, replica in enumerate(cluster.replicas):
                wait_for_more_messages()
                replica.process.terminate()
                wait_for_more_messages()
                cluster.restart_replica(index)
            wait_for_more_messages()
        finally:
            stop_event.set()
    for client in clients:
        client.result()

    assert {(message["stopReason"], get_message_text(message)) for message in messages} == {
        ("stop", "".join(WORDS))
    }
    assert len(script.requests) == len(messages)

    def count_billed_requests():
        rows = cluster.http.get("/v1/usage").json()["data"]
        return sum(row["requests"] for row in rows if row["model"] == script.model)

    wait_until(lambda: count_billed_requests() == len(messages))
