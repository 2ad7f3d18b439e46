"""A mock provider that injects the fault in the prompt: FAULT-WORD_COUNT-OFFSET-STREAM_INDEX."""

import asyncio
import json
import math
import random
import re
from collections import Counter
from contextlib import suppress

from bench.chaos_ledger import ServedUsage
from bench.mock_responses import encode_named_frame
from bench.upstream import OK_RESPONSE_HEAD

RATE_LIMIT_RESPONSE = b"HTTP/1.1 429 Too Many Requests\r\ncontent-length: 0\r\n\r\n"
FAULT_PATTERN = re.compile(r"([a-z]+)-(\d+)-(\d+)-(\d+)")
WORD_INTERVAL_SECONDS = 0.01
INPUT_TOKENS = 10
BYTES_PER_TOKEN = 4
# The share of responses that the fault `cut` ends early, continuations included.
CUT_PROBABILITY = 0.2
REPEATED_CHARS = 30
OVERLOAD_FRAME = encode_named_frame("error", error={"type": "overloaded_error", "message": "Busy"})


def build_words(stream_index: int, count: int) -> list[str]:
    """Every word is unique, so a lost, duplicated or misrouted word is detected."""
    return [f"{stream_index}.{index} " for index in range(count)]


def list_remaining_words(body: str, words: list[str]) -> list[str]:
    """Continues a prefill exactly. After an instruction, it repeats the end of the text first."""
    _, *later_messages = json.loads(body)["messages"]
    if not later_messages:
        return words
    offset = len(later_messages[0]["content"][0]["text"])
    text = "".join(words)
    if later_messages[-1]["role"] == "user":
        return re.findall(r"\S+ ", text[max(offset - REPEATED_CHARS, 0) :])
    return re.findall(r" ?\S+| ", text[offset:])


class FaultyProvider:
    def __init__(self, served: ServedUsage) -> None:
        self.served_usage = served
        self.request_counts: Counter[int] = Counter()
        self.open_request_count = self.cut_count = 0
        self._idle_writers: set[asyncio.StreamWriter] = set()

    def close_idle_connections(self) -> None:
        for writer in self._idle_writers:
            writer.close()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, RuntimeError, asyncio.IncompleteReadError):
            while not writer.is_closing():
                body = await self._read_request_body(reader, writer)
                self.open_request_count += 1
                try:
                    await self._send_response(body, reader, writer)
                finally:
                    self.open_request_count -= 1
        writer.close()

    async def _read_request_body(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> str:
        self._idle_writers.add(writer)
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
        finally:
            self._idle_writers.remove(writer)
        length = int(head.partition(b"content-length:")[2].partition(b"\r")[0])
        return (await reader.readexactly(length)).decode()

    async def _send_response(
        self, body: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        def send_frames(*frames: bytes) -> None:
            writer.write(b"%x\r\n%b\r\n" % (sum(map(len, frames)), b"".join(frames)))

        fault, *numbers = FAULT_PATTERN.findall(body)[0]
        count, fault_offset, stream_index = map(int, numbers)
        self.request_counts[stream_index] += 1
        if fault == "throttle" and self.request_counts[stream_index] == 1:
            writer.write(RATE_LIMIT_RESPONSE)
            return
        words = list_remaining_words(body, build_words(stream_index, count))
        generator = random.Random(f"{body}/{self.request_counts[stream_index]}")
        if fault == "cut" and generator.random() < CUT_PROBABILITY:
            self.cut_count += 1
            fault_offset = generator.randint(0, len(words))
            fault = generator.choice(["reset", "overload"]) if fault_offset else "reset"
        is_cut = fault in ("reset", "stall", "overload")
        writer.write(OK_RESPONSE_HEAD)
        send_frames(
            encode_named_frame("message_start", message={"usage": {"input_tokens": INPUT_TOKENS}}),
            encode_named_frame(
                "content_block_start", index=0, content_block={"type": "text", "text": ""}
            ),
        )
        self.served_usage.tokens["input"] += INPUT_TOKENS
        byte_count = output_tokens = 0
        for word in words[:fault_offset] if is_cut else words:
            if reader.at_eof():
                raise ConnectionResetError
            send_frames(
                encode_named_frame(
                    "content_block_delta", index=0, delta={"type": "text_delta", "text": word}
                )
            )
            byte_count += len(word)
            new_tokens = math.ceil(byte_count / BYTES_PER_TOKEN) - output_tokens
            output_tokens += new_tokens
            self.served_usage.tokens["output"] += new_tokens
            await asyncio.sleep(WORD_INTERVAL_SECONDS)
        if fault == "stall":
            await reader.read()
        elif fault == "overload":
            send_frames(OVERLOAD_FRAME)
        if is_cut:
            writer.transport.abort()
            return
        cache_read_tokens = self.served_usage.get_cache_read_tokens(stream_index)
        usage = {"output_tokens": output_tokens, "cache_read_input_tokens": cache_read_tokens}
        stop = encode_named_frame("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
        send_frames(
            encode_named_frame("content_block_stop", index=0),
            stop,
            encode_named_frame("message_stop"),
        )
        self.served_usage.finished_streams.add(stream_index)
        writer.write(b"0\r\n\r\n")
