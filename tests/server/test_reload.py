"""A running server follows its TOML file, and `.env` on SIGHUP."""

import signal
import time

import psutil

from tests.support.admin import fetch_echo_status
from tests.support.key_helpers import COMPLETE_BODY, build_auth_headers, build_key_toml
from tests.support.server import GatewayProcess
from tests.support.upstream import wait_until

FIRST_HEADERS, SECOND_HEADERS = build_auth_headers("first"), build_auth_headers("second")


def test_the_file_is_followed_through_each_way_of_writing_it(tmp_path, upstream, request):
    providers = upstream.build_providers_toml().replace("UPSTREAM_KEY", "ROTATED_KEY")
    file, script = tmp_path / "streamweir.toml", upstream.add_script(COMPLETE_BODY)

    def swap_config_map(version, toml):
        """Kubernetes writes a new directory, and renames a link to it over `..data`."""
        (tmp_path / version).mkdir()
        (tmp_path / version / file.name).write_text(toml + providers)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    def assert_rejected(log_text):
        wait_until(lambda: log_text in gateway.output)
        assert fetch_echo_status(gateway, SECOND_HEADERS) == 200

    swap_config_map("..1", build_key_toml("first"))
    file.symlink_to(f"..data/{file.name}")
    (tmp_path / ".env").write_text("ROTATED_KEY=old-provider-key")
    gateway = GatewayProcess(tmp_path)
    request.addfinalizer(gateway.stop)

    swap_config_map("..2", "workers = 4\n" + build_key_toml("second"))
    wait_until(lambda: fetch_echo_status(gateway, SECOND_HEADERS) == 200)
    assert fetch_echo_status(gateway, FIRST_HEADERS) == 401
    wait_until(lambda: "need a restart: workers." in gateway.output)

    file.unlink()
    assert_rejected("is missing")
    file.write_text("")
    assert_rejected("is empty")
    file.write_text("[keys.second")
    assert_rejected("is not valid TOML")
    file.write_text('[models.fast]\ntargets = ["nowhere/model"]')
    assert_rejected("nowhere/model")

    with file.open("w") as writer:
        writer.write(providers)
        writer.flush()
        time.sleep(0.6)
        writer.write(build_key_toml("second") + build_key_toml("first"))
        assert fetch_echo_status(gateway, SECOND_HEADERS) == 200
    wait_until(lambda: fetch_echo_status(gateway, FIRST_HEADERS) == 200)

    def get_provider_key():
        gateway.fetch_events(script.model, FIRST_HEADERS)
        return script.requests[-1].headers["authorization"].removeprefix("Bearer ")

    assert get_provider_key() == "old-provider-key"
    (tmp_path / ".env").write_text("ROTATED_KEY=new-provider-key")
    gateway.process.send_signal(signal.SIGHUP)
    wait_until(lambda: get_provider_key() == "new-provider-key")
    assert "Traceback" not in gateway.output


def test_a_replacement_worker_starts_with_the_reloaded_configuration(start_gateway, redis):
    gateway = start_gateway(build_key_toml("first"), "--workers=2", STREAMWEIR_VALKEY_URL=redis.url)
    file = gateway.home / "streamweir.toml"
    file.write_text("# No keys.")
    wait_until(lambda: gateway.output.count("was reloaded") == 2, 90)
    # The supervisor reads the file independently, so it may be one poll behind the workers.
    time.sleep(1)
    file.write_text("invalid")
    children = psutil.Process(gateway.process.pid).children()
    workers = [child for child in children if "--multiprocessing-fork" in child.cmdline()]
    for worker in workers:
        worker.kill()
    psutil.wait_procs(workers, 30)

    assert [fetch_echo_status(gateway, headers) for headers in (FIRST_HEADERS, None)] == [401, 401]
