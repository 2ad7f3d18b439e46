"""Runs a generation on a response body in memory, for tests with too many cases for sockets."""

import asyncio
import json

from streamweir.gateway.gateway import Gateway
from streamweir.gateway.request_context import Caller
from streamweir.runtime import build_config_snapshot
from streamweir.settings import Configuration, Settings
from streamweir.stream import StreamRequest
from tests.support.upstream import ALL_APIS


class _InMemoryTransport:
    """Implements both `Transport` and `UpstreamResponse`."""

    async def open(self, target, prepared, on_sent):
        on_sent()
        self.request_bodies.append(prepared.body)
        self.chunks = filter(
            None, self.responses.pop(0) if self.responses[1:] else self.responses[0]
        )
        return self

    async def consume(self, consumer):
        return any(map(consumer, self.chunks))

    def close(self, may_finish=False):
        pass


class Replayer:
    def __init__(self, provider_settings=None, **settings):
        providers = {api: {"api": api, "base_url": "http://127.0.0.1:9"} for api in ALL_APIS}
        for api, overrides in (provider_settings or {}).items():
            providers[api] |= overrides
        settings = Settings(
            providers=providers, retry={"max_attempts": 1, "cooldown": 0}, **settings
        )
        self._runner = asyncio.Runner()
        self._runner.run(self._create_gateway(Configuration(settings)))

    async def _create_gateway(self, config):
        self._transport = _InMemoryTransport()
        self._gateway = Gateway(build_config_snapshot(config), self._transport)

    def __call__(self, api, *chunks, status=200, headers=None, **fields):
        """Returns the events for a response body that arrives as `chunks`."""
        return self.replay_attempts(api, [chunks], status=status, headers=headers, **fields)

    @property
    def request_bodies(self):
        """The provider's request bodies in the last replay."""
        return self._transport.request_bodies

    def replay_attempts(self, api, responses, status=200, headers=None, **fields):
        """`responses` has each attempt's chunks. The last response repeats."""
        self._transport.responses, self._transport.request_bodies = list(responses), []
        self._transport.status, self._transport.headers = status, headers or {}
        request = StreamRequest(model=f"{api}/model", prompt="Hello.", coalesce_ms=0, **fields)
        return self._runner.get_loop().run_until_complete(self._collect_events(request))

    async def _collect_events(self, request):
        queue, events = self._gateway.stream(await self._gateway.admit(Caller(), request)), []
        while not queue.is_finished:
            events += await queue.read_batch()
        return [json.loads(event.to_json()) for event in events]

    def close(self):
        self._runner.close()
