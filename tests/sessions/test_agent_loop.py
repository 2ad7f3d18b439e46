"""`AgentLoop` without HTTP, a provider or a database."""

import asyncio
import json

import pytest

from streamweir.common.errors import GatewayError
from streamweir.gateway.retries import AttemptIterator, TargetHealth
from streamweir.sessions.agent.loop import AgentLoop
from streamweir.sessions.guardrails.factory import build_guardrails
from streamweir.sessions.run import RunContext
from streamweir.sessions.session import Session
from streamweir.sessions.tools.registry import ToolRegistry
from streamweir.settings.limits import Retry
from streamweir.stream import AssistantMessage, Done, Start, Text, Timing, Tool, ToolCall, Usage
from streamweir.stream.sessions import PromptRequest, RunView, SessionOptions
from tests.support import session_client

TEXT = Text(text="Answer")
CLIENT_CALL = ToolCall(id="a", name="client_tool", arguments={})
UNKNOWN_CALL = ToolCall(id="a", name="unknown", arguments={})


class FakeRunEnvironment:
    """Acts as the model client, the journal and the publisher.

    `queued_modes` maps the number of a save to the mode of a prompt that is queued just before it.
    """

    is_thinking_omitted = False

    def __init__(self, blocks, queued_modes=(), first_failing_save=None):
        self.blocks, self.queued_modes, self.first_failing_save = (
            list(blocks),
            dict(queued_modes),
            first_failing_save,
        )
        self.save_count, self.stored_entries, self.events = 0, [], session_client.RunEvents()

    def create_model_client(self, model, fallbacks):
        self.attempts = AttemptIterator([model], Retry(), TargetHealth())
        return self

    def get_context_window(self):
        return None

    async def start_attempt(self, request, sink):
        block = self.blocks.pop(0)
        reason = "stop" if block is TEXT else "toolUse"
        origin = {
            "provider": "p",
            "api": "a",
            "model": "m",
            "timing": Timing(total_ms=0, attempts=1),
        }
        message = AssistantMessage(content=[block], stop_reason=reason, usage=Usage(), **origin)
        sink.write([Start(id="s", model="m"), Done(reason=reason, message=message)])
        return self

    async def save(self, session, *, release=False):
        self.save_count += 1
        if self.first_failing_save and self.save_count >= self.first_failing_save:
            raise GatewayError("unavailable", "The database is down.")
        self.stored_entries += [entry for _, entry in session.unsaved_entries]
        session.mark_saved()
        if mode := self.queued_modes.get(self.save_count):
            session.last_queue_position += 1
            session.queue[session.last_queue_position] = PromptRequest(prompt=mode, mode=mode)
        return release and not mode

    def publish(self, events):
        assert all(
            event.message in self.stored_entries for event in events if event.type == "message_end"
        )
        self.events += [json.loads(event.to_json()) for event in events]

    def run_loop(self, **options):
        session = self.session = Session("id", SessionOptions(model="m", **options))
        session.state.last_run = RunView(id="run", url="/", status="running")
        session.add_prompt(PromptRequest(prompt="Go."))
        self.stored_entries += session.messages
        session.mark_saved()

        async def load_tools():
            return ToolRegistry([Tool(name="client_tool")], ())

        run = RunContext(session, self, self, self.create_model_client)
        asyncio.run(AgentLoop(run, build_guardrails(session.options, ()), load_tools).run())
        assert not self.blocks
        return session_client.assert_run_grammar(self.events)


def list_prompts_and_roles(run):
    return [
        message["content"] if message["role"] == "user" else message["role"]
        for message in run.messages
    ]


@pytest.mark.parametrize("mode", ["steer", "followUp"])
def test_prompt_queued_during_final_commit_starts_another_turn(mode):
    run = FakeRunEnvironment([TEXT, TEXT], {1: mode}).run_loop()

    assert (run.status, list_prompts_and_roles(run)) == (
        "completed",
        ["Go.", "assistant", mode, "assistant"],
    )


def test_follow_up_waits_for_response_to_tool_results():
    run = FakeRunEnvironment([UNKNOWN_CALL, TEXT, TEXT], {1: "followUp"}).run_loop()

    assert list_prompts_and_roles(run) == [
        "Go.",
        "assistant",
        "toolResult",
        "assistant",
        "followUp",
        "assistant",
    ]


def test_follow_up_waits_for_client_tool_results():
    environment = FakeRunEnvironment([CLIENT_CALL], {1: "followUp"})

    assert environment.run_loop().status == "requires_action"
    assert len(environment.session.queue) == 1


@pytest.mark.parametrize("save", [1, 2])
def test_steer_skips_client_tool_calls(save):
    run = FakeRunEnvironment([CLIENT_CALL, TEXT], {save: "steer"}).run_loop()

    assert list_prompts_and_roles(run) == ["Go.", "assistant", "toolResult", "steer", "assistant"]


def test_run_stops_at_max_turns_and_stores_queued_prompts():
    run = FakeRunEnvironment([UNKNOWN_CALL, UNKNOWN_CALL], {1: "followUp"}).run_loop(max_turns=2)

    assert (run.status, list_prompts_and_roles(run)[-2:]) == (
        "limit_reached",
        ["toolResult", "followUp"],
    )


def test_unsaved_message_is_discarded_without_message_end():
    run = FakeRunEnvironment([TEXT], first_failing_save=1).run_loop()

    assert (run.status, list_prompts_and_roles(run)) == ("failed", ["Go."])
    assert run.filter_by_type("message_discarded")[0]["reason"] == "not_stored"
