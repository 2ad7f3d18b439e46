"""`Runtime.reload`, and stored keys across restarts, outages and their cleanup."""

import asyncio
import logging
import sqlite3
import time
from contextlib import asynccontextmanager, closing

import httpx2
import pytest

from streamweir import open_runtime
from streamweir.accounting.usage_totals import (
    NANODOLLARS_PER_DOLLAR,
    UsageCounters,
    get_month_start,
    to_epoch_day,
)
from streamweir.api import create_app
from streamweir.api.middleware.authentication import check_network_exposure
from streamweir.common.errors import ConfigError
from streamweir.gateway.key_administration import KeyAdministration
from streamweir.settings import Configuration, Settings, load_config
from streamweir.storage.database.drivers import create_driver
from streamweir.storage.database.engine import open_database
from streamweir.storage.database.migrations import upgrade_schema
from streamweir.stream.admin import NewKey
from tests.support.admin import ADMIN_HEADERS, ADMIN_KEY
from tests.support.isolated_config import build_isolated_config
from tests.support.key_helpers import build_auth_headers, build_key_toml
from tests.support.resumable_streams import TEXT, create_paused_script

ADMIN_TOML = f'admin_key = "{ADMIN_KEY}"\n'
WEB_HEADERS = build_auth_headers("web")


@asynccontextmanager
async def open_client(config, peer="127.0.0.1"):
    async with open_runtime(config) as runtime:
        transport = httpx2.ASGITransport(create_app(runtime), client=(peer, 1234))
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
            yield runtime, client


async def post_echo(client, headers=None):
    body = {"model": "demo/echo", "prompt": "Hi"}
    return (await client.post("/v1/complete", json=body, headers=headers)).status_code


async def create_key(runtime, name, **settings):
    keys = KeyAdministration(runtime.key_store, runtime.snapshot.settings)
    secret = await keys.create_key(NewKey(name=name, **settings))
    await runtime.key_follower.wait_for_poll(is_urgent=True)
    return {"x-api-key": secret.key}


def test_a_reload_keeps_streams_counters_and_cooldowns(tmp_path, upstream):
    script, resume_event = create_paused_script(upstream)
    before = build_key_toml("web", requests_per_minute=2) + upstream.build_providers_toml()
    after = "port = 1\n[limits]\nstore_bytes = 9\n" + build_key_toml("web", requests_per_minute=3)

    async def check_reload():
        async with open_client(build_isolated_config(tmp_path, before)) as (runtime, client):
            await create_key(runtime, "stored", provider_tools=[])
            stored_key = runtime.snapshot.keys.by_name["stored"]
            async with runtime.stream(script.model, "Hi", key_name="web") as stream:
                await asyncio.to_thread(script.wait_for_request)
                cooldowns = runtime.gateway.services.target_health.in_cooldown
                cooldowns.add(runtime.snapshot.router.resolve_model("demo/echo")[0], 60)
                restart_settings = await runtime.reload(build_isolated_config(tmp_path, after))
                resume_event.set()
                assert (await stream.result()).content[0].text == TEXT
            assert restart_settings == ["port", "limits.store_bytes"]
            assert runtime.snapshot.settings.port == 8000
            assert script.api not in runtime.snapshot.router.providers
            assert runtime.snapshot.keys.by_name["stored"] is stored_key
            assert runtime.snapshot.router.resolve_model("demo/echo")[0] in cooldowns
            assert [await post_echo(client, WEB_HEADERS) for _ in range(3)] == [200, 200, 429]

    asyncio.run(check_reload())


def test_reload_reads_the_file_again_and_raises_for_an_invalid_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "gateway.toml"
    file.write_text("")

    async def check_reload():
        async with open_client(load_config(file, database_url="sqlite:///a.db")) as (
            runtime,
            client,
        ):
            file.write_text(build_key_toml("web"))
            assert await runtime.reload() == []
            file.write_text("unknown = 1")
            with pytest.raises(ConfigError, match="unknown"):
                await runtime.reload()
            assert [await post_echo(client, each) for each in (WEB_HEADERS, None)] == [200, 401]

    asyncio.run(check_reload())


@pytest.mark.parametrize(
    ("before", "peer", "path", "status"),
    [
        (build_key_toml("web"), "127.0.0.1", "/v1/usage", 401),
        ('allow_anonymous = true\napi_key = "secret"', "192.0.2.1", "/v1/usage", 401),
        (build_key_toml("web"), "127.0.0.1", "/admin/keys", 403),
        (ADMIN_TOML, "127.0.0.1", "/admin/keys", 403),
        ("", "192.0.2.1", "/v1/usage", 403),
    ],
)
def test_no_reload_opens_a_gateway(tmp_path, before, peer, path, status):
    async def check_reloads():
        async with open_client(build_isolated_config(tmp_path, before), peer) as (runtime, client):
            for _ in range(2):
                await runtime.reload(build_isolated_config(tmp_path, "allow_anonymous = true"))
                assert (await client.get(path)).status_code == status

    asyncio.run(check_reloads())


def test_deleting_the_last_key_keeps_the_gateway_closed_after_a_restart(database_url):
    settings = Settings(database_url=database_url, allow_anonymous=True, admin_key=ADMIN_KEY)

    async def check_restarts():
        async with open_client(Configuration(settings)) as (runtime, client):
            assert await post_echo(client) == 200
            headers = await create_key(runtime, "web")
        async with open_client(Configuration(settings)) as (_, client):
            assert await post_echo(client, headers) == 200
            await client.delete("/admin/keys/web", headers=ADMIN_HEADERS)
            assert await post_echo(client) == 401
        async with open_client(Configuration(settings)) as (_, client):
            assert [await post_echo(client, each) for each in (headers, None)] == [401, 401]

    asyncio.run(check_restarts())
    check_network_exposure(Configuration(Settings(database_url=database_url, host="0.0.0.0")))


def test_unreadable_keys_stay_in_effect_and_prevent_a_start(tmp_path, caplog):
    config = build_isolated_config(tmp_path)

    async def check_outage():
        async with open_client(config) as (runtime, client):
            headers = await create_key(runtime, "web")
            with closing(sqlite3.connect(tmp_path / "test.db")) as connection:
                connection.execute("DROP TABLE api_key_state")
            await runtime.key_follower.wait_for_poll(is_urgent=True)
            assert [await post_echo(client, each) for each in (headers, None)] == [200, 401]
        with pytest.raises(ConfigError, match="Cannot read the keys in the database"):
            async with open_runtime(config):
                pass

    asyncio.run(check_outage())
    assert caplog.text.count("Key changes cannot be read") == 1


def test_a_configured_key_shadows_a_stored_one(tmp_path, caplog):
    async def check_shadowing():
        async with open_client(build_isolated_config(tmp_path)) as (runtime, client):
            callers = (await create_key(runtime, "web"), WEB_HEADERS)
            await runtime.reload(build_isolated_config(tmp_path, build_key_toml("web")))
            assert [await post_echo(client, each) for each in callers] == [401, 200]
            await runtime.reload(build_isolated_config(tmp_path))
            assert [await post_echo(client, each) for each in callers] == [200, 401]

    with caplog.at_level(logging.WARNING):
        asyncio.run(check_shadowing())
    assert "`web` is shadowed" in caplog.text


def test_a_stored_key_that_becomes_the_admin_key_cannot_call_a_model(tmp_path):
    async def check_access():
        async with open_client(build_isolated_config(tmp_path)) as (runtime, client):
            headers = await create_key(runtime, "operator")
            toml = f'admin_key = "{headers["x-api-key"]}"'
            await runtime.reload(build_isolated_config(tmp_path, toml))
            assert (await client.get("/admin/keys", headers=headers)).status_code == 200
            assert await post_echo(client, headers) == 401

    asyncio.run(check_access())


def test_a_monthly_budget_counts_only_this_month_after_a_restart(tmp_path):
    toml = build_key_toml("web", usd_per_month=2) + build_key_toml("app", usd_per_month=2)
    config = build_isolated_config(tmp_path, f'{toml}[prices."demo/*"]\ninput = 1\noutput = 1')
    month_start = get_month_start(to_epoch_day(time.time()))

    async def check_budgets():
        async with open_runtime(config) as runtime:
            spending = UsageCounters(requests=1, nanodollars=2 * NANODOLLARS_PER_DOLLAR)
            runtime.ledger.add(month_start, "web", "demo", "echo", spending)
            runtime.ledger.add(month_start - 1, "app", "demo", "echo", spending)
            runtime.ledger.save()
        async with open_client(config) as (_, client):
            assert await post_echo(client, WEB_HEADERS) == 429
            assert await post_echo(client, build_auth_headers("app")) == 200

    asyncio.run(check_budgets())


def test_a_key_revoked_while_its_request_is_uploaded_is_refused(tmp_path):
    async def check_upload():
        async with open_client(build_isolated_config(tmp_path, ADMIN_TOML)) as (runtime, client):

            async def send_body(is_recreated):
                await client.delete("/admin/keys/web", headers=ADMIN_HEADERS)
                if is_recreated:
                    await create_key(runtime, "web")
                yield b'{"model": "demo/echo", "prompt": "Hi"}'

            for is_recreated in (False, True):
                headers, body = await create_key(runtime, "web"), send_body(is_recreated)
                response = await client.post("/v1/complete", content=body, headers=headers)
                assert response.json()["error"]["message"] == "The key was revoked."

    asyncio.run(check_upload())


def test_expired_keys_leave_nothing_in_memory_or_in_the_tables(database_url, monkeypatch):
    async def check_cleanup():
        settings = Settings(database_url=database_url)
        async with open_client(Configuration(settings)) as (runtime, client):
            for name, expires_at in (("kept", None), ("tab", time.time() + 600)):
                headers = await create_key(runtime, name, expires_at=expires_at, usd_per_day=1)
                body = {"model": "demo/echo"}
                (await client.post("/v1/sessions", json=body, headers=headers)).raise_for_status()
            later = time.time() + 8 * 86_400
            with monkeypatch.context() as patch:
                patch.setattr(time, "time", lambda: later)
                await runtime.live_config.remove_ended_keys()
            keys = runtime.snapshot.keys
            assert [*keys.by_name, *keys.expiry_by_name, *runtime.admission.quotas] == ["kept"] * 2
            assert [record.name for record in await runtime.key_store.list_records()] == ["kept"]
        async with open_database(settings) as database:
            owners = await database.read(
                lambda db: db.exec_driver_sql("SELECT owner FROM sessions").scalars().all()
            )
            assert owners == [keys.find_owner("kept")]

    asyncio.run(check_cleanup())


@pytest.mark.parametrize("revision", ["0002", "0003"])
def test_a_database_of_an_earlier_revision_opens_whole(database_url, revision):
    settings = Settings(database_url=database_url, api_key="secret")
    statement = (
        "INSERT INTO ledger (day, key_name, model, writer, requests, estimated, unpriced, "
        "nanodollars, input, output, cache_read, cache_write, reasoning) "
        "VALUES ('2026-01-01', 'default', 'a/b', 'old', 3, 0, 0, 5, 1, 1, 0, 0, 0)"
    )

    driver = create_driver(settings)
    upgrade_schema(driver, revision)
    with closing(driver.connect()) as connection:
        connection.execute(statement)
        connection.commit()

    async def check_upgrade():
        async with open_client(Configuration(settings)) as (runtime, client):
            assert await post_echo(client, await create_key(runtime, "web")) == 200
            query = "since=2026-01-01&until=2026-01-01"
            report = await client.get(f"/v1/usage?{query}", headers={"x-api-key": "secret"})
            assert report.json()["total"]["requests"] == 3

    asyncio.run(check_upgrade())
