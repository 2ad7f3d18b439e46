"""Which configurations let another process verify the blocks of a provider without a key."""

import asyncio

import pytest

from streamweir import open_runtime
from streamweir.providers import block_signatures
from streamweir.providers.loader import load_providers
from streamweir.settings import Configuration, Settings
from streamweir.settings.accounting import hash_key
from tests.support.isolated_config import build_isolated_config

BLOCK = {"type": "hologram"}
LONG_KEY = "k" * 32
LISTED_KEYS = {"team": {"sha256": hash_key(LONG_KEY.encode())}}


def create_signer(**settings):
    providers = {"proxy": {"api": "anthropic-messages", "base_url": "http://127.0.0.1:9"}}
    config = Configuration(Settings(providers=providers, **settings))
    return create_provider_signer(load_providers(config))


def create_provider_signer(providers):
    return block_signatures.BlockSigner(providers["proxy"], lambda block: None)


@pytest.mark.parametrize(
    ("settings", "is_verified"),
    [
        ({}, True),
        ({"api_key": LONG_KEY}, True),
        ({"admin_key": "a" * 32, "keys": LISTED_KEYS}, True),
        # A restricted caller knows, or could guess, every value of these.
        ({"keys": LISTED_KEYS}, False),
        ({"api_key": LONG_KEY, "keys": LISTED_KEYS}, False),
        ({"admin_key": "admin"}, False),
    ],
)
def test_block_is_verified_by_another_process(monkeypatch, settings, is_verified):
    signature = create_signer(**settings).encode(BLOCK)

    monkeypatch.setattr(block_signatures, "_PROCESS_SECRET", "secret of another process")

    assert create_signer(**settings).decode(signature) == (BLOCK if is_verified else None)


@pytest.mark.parametrize(
    ("toml", "is_verified"), [("", False), (f'api_key = "{LONG_KEY}"\n', True)]
)
def test_signature_from_a_guessable_secret_is_rejected_after_the_first_stored_key(
    tmp_path, toml, is_verified
):
    toml += '[providers.proxy]\napi = "anthropic-messages"\nbase_url = "http://127.0.0.1:9"'
    config = build_isolated_config(tmp_path, toml)
    signature = create_provider_signer(load_providers(config)).encode(BLOCK)
    expected_block = BLOCK if is_verified else None

    def decode_block(runtime):
        return create_provider_signer(runtime.snapshot.router.providers).decode(signature)

    async def check_signature():
        async with open_runtime(config) as runtime:
            assert decode_block(runtime) == BLOCK
            await runtime.key_store.create("web", hash_key(b"web"), {}, None)
            await runtime.key_follower.wait_for_poll(is_urgent=True)
            assert decode_block(runtime) == expected_block
            await runtime.reload(config)
            assert decode_block(runtime) == expected_block
        async with open_runtime(config) as restarted_runtime:
            assert decode_block(restarted_runtime) == expected_block

    asyncio.run(check_signature())
