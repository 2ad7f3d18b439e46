"""Validates session options, and applies them to a new or patched session."""

from collections.abc import Sequence

from streamweir.common.errors import GatewayError
from streamweir.gateway.gateway import Gateway
from streamweir.providers.json_schema.validator import InvalidSchemaError, check_schema
from streamweir.sessions.agent.model_client import build_model_request
from streamweir.sessions.guardrails.factory import build_guardrails, find_duplicate_rule_name
from streamweir.sessions.session import (
    INTERRUPTED_CALL_TEXT,
    SUPERSEDED_CALL_TEXT,
    Session,
    list_tool_calls,
)
from streamweir.stream import AssistantTurn, Message, UserMessage
from streamweir.stream.sessions import CreateSession, GuardFiles, PatchSession, Rule, SessionOptions


def check_options(options: SessionOptions, operator_rules: Sequence[Rule]) -> None:
    """Raises `GatewayError` for options that would fail every run, or have no effect.

    It loads RE2 and jsonschema, so call it off the event loop.
    """
    if name := find_duplicate_rule_name([*operator_rules, *(options.rules or ())]):
        message = f"There is already a rule named {name!r}, in `rules` or among the operator's."
        raise GatewayError("invalid_request", message)
    guard, tools = build_guardrails(options, operator_rules).guard, options.tools or []
    for index, tool in enumerate(tools):
        try:
            check_schema(tool.parameters or {})
        except InvalidSchemaError as error:
            message = f"`tools[{index}].parameters` cannot be used: {error}."
            raise GatewayError("invalid_request", message) from None
    knows_all_tools = tools and not options.mcp_servers
    if guard and knows_all_tools and not any(guard.is_guarded_tool(tool.name) for tool in tools):
        message = "`guard` applies to none of the `tools`. List the edit tools in `guard.tools`."
        raise GatewayError("invalid_request", message)


def check_model_support(
    gateway: Gateway, options: SessionOptions, messages: Sequence[Message]
) -> None:
    """Raises `GatewayError` for an unsupported file or option, which would fail every run."""
    # MCP tools are listed only during a run, so `toolChoice` cannot be checked against them here.
    request = build_model_request(
        options, messages, options.tools or (), is_prompted=not options.mcp_servers
    )
    targets = gateway.snapshot.router.resolve_targets(options.model, options.fallbacks or ())
    gateway.snapshot.translator.prepare_first_supported(request, targets)


def build_session(session_id: str, body: CreateSession) -> Session:
    values = {name: getattr(body, name) for name in SessionOptions.model_fields}
    # System messages join the system prompt, because compaction would remove them from `messages`.
    system_prompts = [
        message.content for message in body.messages or () if message.role == "system"
    ]
    values["system_prompt"] = (
        "\n\n".join(filter(None, [body.system_prompt, *system_prompts])) or None
    )
    session = Session(session_id, options := SessionOptions(**values))
    _set_options(session, options)
    for message in body.messages or ():
        if message.role != "system":
            session.add_message(message)
    assistant_messages = [message for message in body.messages or () if message.role == "assistant"]
    if assistant_messages and _is_unfinished(assistant_messages[-1]):
        session.fail_open_calls(INTERRUPTED_CALL_TEXT)
    if body.prompt:
        session.fail_open_calls(SUPERSEDED_CALL_TEXT)
        session.add_message(UserMessage(content=body.prompt))
    return session


def _is_unfinished(message: AssistantTurn) -> bool:
    has_truncated_call = any(call.arguments is None for call in list_tool_calls(message))
    return has_truncated_call or message.stop_reason in ("length", "error", "aborted")


def apply_patch(session: Session, patch: PatchSession) -> None:
    values = dict(session.options) | {name: getattr(patch, name) for name in patch.model_fields_set}
    if values["model"] is None:
        raise GatewayError("invalid_request", "`model` cannot be null: it has no default.")
    provided = {name: value for name, value in values.items() if value is not None}
    _set_options(session, SessionOptions(**provided))


def _set_options(session: Session, options: SessionOptions) -> None:
    """Attached files are stored apart from the options, since a prompt can replace them."""
    guard = options.guard
    if guard is None or guard.files is not None:
        session.attach_files(GuardFiles(files=guard.files or {} if guard else {}))
    guard_without_files = guard and guard.model_copy(update={"files": None})
    session.options = options.model_copy(update={"guard": guard_without_files})
    session.is_setup_changed = True
