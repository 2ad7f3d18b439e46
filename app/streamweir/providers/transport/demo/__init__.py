"""A scripted provider that needs no key. It writes Anthropic's events for the real decoder."""

import asyncio
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Final, get_args

from streamweir.providers.models.hosts import Host
from streamweir.providers.provider import PreparedRequest, Provider, Target
from streamweir.providers.transport import BodyConsumer, UpstreamResponse
from streamweir.providers.transport.demo import faults, scripts
from streamweir.providers.transport.demo.faults import Delay, ScriptStep
from streamweir.providers.transport.demo.prompt import DemoRequestBody
from streamweir.settings.catalog import ModelRules
from streamweir.stream.json_codec import dumps
from streamweir.stream.messages import MediaKind
from streamweir.stream.request import ProviderToolType

_SECONDS_PER_WORD: Final = 0.03
_SCRIPTS: Final[Mapping[str, Callable[[DemoRequestBody], Iterator[ScriptStep]]]] = {
    "echo": scripts.run_echo_script,
    "tools": scripts.run_tools_script,
    "search": scripts.run_search_script,
    "image": scripts.run_image_script,
    "fail": faults.run_fail_script,
    "overload": faults.run_overload_script,
    "stall": faults.run_stall_script,
    "cut-call": faults.run_cut_call_script,
    "slow": faults.run_slow_script,
}
_RATE_LIMIT_MODEL: Final = "rate-limit"
# Above the default `retry.max_delay`, so that the error reaches the client without a retry.
_RETRY_AFTER_SECONDS: Final = 30

# The router maps its empty `base_url` to `DemoTransport`.
DEMO_PROVIDER: Final = Provider(
    "demo",
    "anthropic-messages",
    "",
    Host(
        "anthropic-messages",
        # An application can send its real requests, although no script depends on these.
        rules=ModelRules(
            inputs=get_args(MediaKind),
            provider_tools=get_args(ProviderToolType),
            provider_tool_options=("maxUses", "allowedDomains", "blockedDomains"),
        ),
    ),
    static_model_ids=(*_SCRIPTS, _RATE_LIMIT_MODEL),
)


class DemoTransport:
    async def open(
        self, target: Target, prepared: PreparedRequest, on_sent: Callable[[], None]
    ) -> UpstreamResponse:
        on_sent()
        if target.model == _RATE_LIMIT_MODEL:
            return _RateLimitResponse()
        return _ScriptedResponse(_SCRIPTS[target.model](prepared.body))

    async def close(self) -> None:
        """There are no connections to close."""


class _ScriptedResponse:
    def __init__(self, steps: Iterator[ScriptStep]) -> None:
        self.status = 200
        self.headers: dict[str, str] = {}
        self._steps = steps

    async def consume(self, consumer: BodyConsumer) -> bool:
        for step in self._steps:
            if isinstance(step, Delay):
                is_stall = math.isinf(step.seconds)
                await (asyncio.Event().wait() if is_stall else asyncio.sleep(step.seconds))
                continue
            if step["type"] == "content_block_delta":
                await asyncio.sleep(_SECONDS_PER_WORD)
            if consumer(f"event: {step['type']}\ndata: {dumps(step)}\n\n".encode()):
                return True
        return False

    def close(self, *, may_finish: bool = False) -> None:
        self._steps = iter(())


class _RateLimitResponse:
    def __init__(self) -> None:
        self.status = 429
        self.headers = {"retry-after": str(_RETRY_AFTER_SECONDS)}

    async def consume(self, consumer: BodyConsumer) -> bool:
        error = {"type": "rate_limit_error", "message": "The demo model is always rate limited."}
        return consumer(dumps({"type": "error", "error": error}).encode())

    def close(self, *, may_finish: bool = False) -> None:
        """There is no connection to close."""
