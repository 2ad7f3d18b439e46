"""The client of one stream in the chaos run, and the checks of what it received."""

import asyncio
import json
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from bench.chaos_ledger import ServedUsage
from bench.chaos_upstream import build_words

FAULT_WEIGHTS = {"none": 70, "reset": 10, "stall": 5, "throttle": 15}
EXPECTED_OUTCOMES = {
    "none": ["done"],
    "throttle": ["done"],
    "reset": ["upstream_disconnected"],
    "stall": ["timeout"],
    # All attempts may be cut. The run bounds the share of such streams.
    "cut": ["done", "upstream_disconnected", "overloaded"],
}
MAX_REQUEST_COUNTS = {"throttle": 2, "cut": 6}
TIMEOUT_SECONDS = 90

Frame = tuple[str, dict[str, Any]]


@dataclass
class Replica:
    url: str
    is_killed: bool = False


@dataclass
class ReaderResult:
    frames: list[Frame] = field(default_factory=list)
    disconnect_count: int = 0

    @property
    def has_ended(self) -> bool:
        return bool(self.frames) and self.frames[-1][1]["type"] in ("done", "error")


class StreamTrial:
    def __init__(
        self,
        seed: int,
        stream_index: int,
        served: ServedUsage,
        http: aiohttp.ClientSession,
        replicas: list[Replica],
        has_recovery: bool,
    ) -> None:
        self.stream_index = stream_index
        self._random = generator = random.Random(f"{seed}/{stream_index}")
        self._http, self._replicas = http, replicas
        self.fault = generator.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()))[0]
        self.fault = "cut" if has_recovery else self.fault
        self.is_resumable = generator.random() < 0.7
        self._words = build_words(stream_index, generator.randint(5, 40))
        self._body = {
            "model": served.get_model(stream_index),
            "prompt": f"{self.fault}-{len(self._words)}-{generator.randint(1, 4)}-{stream_index}",
            "coalesceMs": generator.choice([0, 50]),
        }
        self._headers = {"idempotency-key": str(stream_index)} if self.is_resumable else {}
        self._authorization = {"x-api-key": served.get_api_key(stream_index)}
        self._cancel_frame_count = generator.randint(1, 6) if generator.random() < 0.15 else None
        self._disconnect_probability = generator.choice([0, 0, 0.2])
        self._has_second_reader = self.is_resumable and generator.random() < 0.3
        if has_recovery:
            # The client retries without limit, so every stream should end in `done`.
            models = [self._body["model"], self._body["model"].replace("chaos/", "prefill/")]
            if stream_index // served.model_count % 2:
                models.reverse()
            self._body |= {"recovery": "continue", "model": models[0], "fallbacks": models[1:]}
            self._cancel_frame_count = None
            self._disconnect_probability *= self.is_resumable
        self._choose_replica: Callable[[], Replica] = lambda: generator.choice(replicas)
        # With an idempotency key, any replica that was sent the request may be the owner.
        self._possible_owners: list[Replica] = []
        self._was_cancelled = False
        self.primary_result, self._secondary_result = ReaderResult(), ReaderResult()

    @property
    def is_delivered(self) -> bool:
        """Whether either reader got `done`."""
        frames = self.primary_result.frames[-1:] + self._secondary_result.frames[-1:]
        return any(event["type"] == "done" for _, event in frames)

    async def run(self) -> None:
        async with asyncio.timeout(TIMEOUT_SECONDS), asyncio.TaskGroup() as group:
            group.create_task(self._read_stream(self.primary_result))
            if self._has_second_reader:
                group.create_task(self._read_stream(self._secondary_result))

    def check_outcome(self, request_count: int) -> str:
        """Returns the stream's outcome. Raises `AssertionError` if an invariant is violated."""
        assert request_count <= MAX_REQUEST_COUNTS.get(self.fault, 1), f"{request_count} requests"
        events = [event for _, event in self.primary_result.frames]
        text = "".join(event.get("delta", "") for event in events)
        assert "".join(self._words).startswith(text), f"wrong text: {text}"
        assert len(dict(self.primary_result.frames)) == len(events), "duplicate frame id"
        assert sum(event["type"] in ("done", "error") for event in events) <= 1, (
            "two terminal events"
        )
        was_owner_killed = any(replica.is_killed for replica in self._possible_owners)
        if not self.primary_result.has_ended:
            assert not self.is_resumable, "no terminal event"
            assert self.primary_result.disconnect_count or was_owner_killed, "no terminal event"
            return (
                "plain, client disconnected"
                if self.primary_result.disconnect_count
                else "plain, replica killed"
            )
        outcome = events[-1].get("error", {}).get("code", "done")
        final_text = "".join(block["text"] for block in events[-1]["message"]["content"])
        if outcome == "unavailable" and was_owner_killed:
            assert text.startswith(final_text), "the final message has text that was not streamed"
            return outcome if final_text == text else "unavailable, reader was ahead of Valkey"
        assert outcome in (*EXPECTED_OUTCOMES[self.fault], "aborted" * self._was_cancelled), (
            f"got {outcome}"
        )
        assert final_text == text, "the message differs from its deltas"
        assert outcome != "done" or text == "".join(self._words), "text is missing"
        block_event_types = ["text_start", *["text_delta"] * (len(events) - 4), "text_end"]
        assert [event["type"] for event in events[:-1]] in (
            ["start"],
            ["start", *block_event_types],
        )
        if self._has_second_reader and not was_owner_killed:
            assert self._secondary_result.frames == self.primary_result.frames, (
                "two readers disagree"
            )
        return outcome

    async def _read_stream(self, result: ReaderResult) -> None:
        """A resumable stream is read until the 204, as `EventSource` would."""
        while True:
            replica = self._choose_replica()
            try:
                if await self._connect(replica, result) == 204:
                    return
            except aiohttp.ClientError:
                if not replica.is_killed:
                    raise
            if not self.is_resumable:
                return

    async def _connect(self, replica: Replica, result: ReaderResult) -> int:
        headers = self._headers
        if result.frames:
            headers = {"last-event-id": result.frames[-1][0]}
        else:
            self._possible_owners.append(replica)
        url, headers = f"{replica.url}/v1/stream", headers | self._authorization
        async with self._http.post(url, json=self._body, headers=headers) as response:
            assert response.status in (200, 204), f"{response.status} {await response.text()}"
            while response.status == 200 and (frame := await _read_frame(response)):
                result.frames.append(frame)
                if result is self.primary_result and len(result.frames) == self._cancel_frame_count:
                    await self._cancel_stream(result.frames[0][1]["id"])
                if not result.has_ended and self._random.random() < self._disconnect_probability:
                    result.disconnect_count += 1
                    response.close()
                    break
            return response.status

    async def _cancel_stream(self, stream_id: str) -> None:
        self._was_cancelled = True
        with suppress(aiohttp.ClientError):
            url = f"{self._choose_replica().url}/v1/streams/{stream_id}"
            async with self._http.delete(url, headers=self._authorization):
                pass


async def _read_frame(response: aiohttp.ClientResponse) -> Frame | None:
    while (frame := await response.content.readuntil(b"\n\n")).endswith(b"\n\n"):
        if not frame.startswith(b":"):
            id_line, data_line = frame.decode().split("\n")[:2]
            return id_line.removeprefix("id: "), json.loads(data_line.removeprefix("data: "))
    return None
