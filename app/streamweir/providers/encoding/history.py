"""Repairs a conversation for one target, with the same algorithm for every API.

The result depends only on the messages and the target, and appending messages never changes a turn
that the model has answered. Prompt caches and prefix-bound thinking signatures rely on both.

An assistant block that the target cannot represent is dropped, without a warning. It is never
converted to another kind, because the model would imitate the converted form in its own output.
"""

from typing import Final, assert_never

from streamweir.common.errors import GatewayError
from streamweir.providers.encoding.call_tracker import CallTracker
from streamweir.providers.encoding.input_parts import (
    InputConverter,
    add_unique_warning,
    build_text_parts,
)
from streamweir.providers.encoding.media import convert_file
from streamweir.providers.encoding.normalized_messages import (
    FilePart,
    HistoryRules,
    InputPart,
    NormalizedAssistantTurn,
    NormalizedTurn,
    NormalizedUserTurn,
    ProviderPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    join_text_parts,
)
from streamweir.providers.encoding.provider_blocks import find_unpaired_blocks, join_cited_text
from streamweir.providers.encoding.thinking_replay import (
    can_replay_thinking,
    drop_trailing_thinking,
)
from streamweir.providers.encoding.tool_identifiers import ToolNameMap
from streamweir.providers.provider import ProviderToolHistory, Target
from streamweir.settings.catalog import ModelRules
from streamweir.stream import AssistantTurn, StreamRequest, ToolCall, ToolResultMessage
from streamweir.stream.arguments import recover_raw_arguments
from streamweir.stream.messages import AtomicBlock

MISSING_RESULT_TEXT: Final = "The call was not run, so it has no result."
EMPTY_RESULT_TEXT: Final = "(no output)"
ATTACHED_RESULT_TEXT: Final = "The result is attached."
FIRST_USER_TURN_TEXT: Final = "(The conversation begins.)"
CONTINUE_TURN_TEXT: Final = "Continue."
GENERATED_FILE_TEXT: Final = "(Your previous response included this file.)"
# Google's documented placeholder for the signature of a call that Gemini did not generate.
PLACEHOLDER_CALL_SIGNATURE: Final = "skip_thought_signature_validator"


class NormalizedHistory:
    """Raises `GatewayError` for unsupported media, or if the repaired history is empty."""

    def __init__(
        self,
        request: StreamRequest,
        target: Target,
        model_rules: ModelRules,
        history_rules: HistoryRules,
        *,
        without_thinking: bool = False,
    ) -> None:
        self.turns: list[NormalizedTurn] = []
        self.tool_names = ToolNameMap()
        if request.provider_tools:
            self.tool_names.reserved_names = history_rules.reserved_tool_names
        self.warnings: list[str] = []
        # Whether any part may refer to another, as a citation or a provider's own block does.
        self.has_references = False
        self.has_assistant_turns = False
        # False if no message has a media or file block, whether it is sent or dropped.
        self.may_have_media = False
        self.tool_history: ProviderToolHistory | None = None
        self._target, self._model_rules, self._history_rules = target, model_rules, history_rules
        self._provider, self._requires_signed_calls = target.provider, model_rules.signed_calls
        self._request, self._without_thinking = request, without_thinking
        self._unpaired_blocks: set[int] | None = None
        self._inputs = InputConverter(target, model_rules, history_rules, self.warnings)
        self._calls = CallTracker(history_rules.call_id_rule)
        # Whether the next assistant content starts a response, instead of continuing one.
        self._expects_new_response = False
        self._last_response_id: str | None = None
        self.instructions = self._add_messages(request)
        self.has_references |= self._inputs.has_cited_documents
        self.may_have_media |= self._inputs.has_media
        self.has_account_files = self._inputs.has_account_files
        self._repair_ends()

    @property
    def system_prompt(self) -> str:
        return "\n\n".join(self.instructions)

    def _add_messages(self, request: StreamRequest) -> list[str]:
        instructions = [request.system_prompt] if request.system_prompt else []
        for index, message in enumerate(request.messages or ()):
            if message.role == "assistant":
                self._add_assistant_message(message)
            elif message.role == "toolResult":
                self._add_tool_result(message, index)
            elif message.role == "user":
                self._add_user_turn(self._inputs.convert_content(message.content, index))
            else:
                instructions.append(message.content)
        if request.prompt:
            self._add_user_turn([*build_text_parts(request.prompt)])
        return list(filter(str.strip, instructions))

    def _repair_ends(self) -> None:
        if not self.turns:
            raise GatewayError(
                "invalid_request",
                "There is nothing to answer: set `prompt`, or add a non-blank user message.",
            )
        self._close_pending_calls()
        if self._history_rules.requires_user_first and self.turns[0].role == "assistant":
            self.turns.insert(0, NormalizedUserTurn([TextPart(FIRST_USER_TURN_TEXT)]))
        if not self._model_rules.prefill and self.get_trailing_assistant_turn():
            self.turns.append(NormalizedUserTurn([TextPart(CONTINUE_TURN_TEXT)]))
            add_unique_warning(
                self.warnings,
                f"{self._target} cannot continue an assistant turn, "
                f"so a user turn saying {CONTINUE_TURN_TEXT!r} was added.",
            )

    def get_trailing_assistant_turn(self) -> NormalizedAssistantTurn | None:
        """The last turn, if it is a prefill: an assistant turn without tool calls or a pause."""
        last_turn = self.turns[-1] if self.turns else None
        if last_turn is None or last_turn.role != "assistant":
            return None
        return None if last_turn.calls or last_turn.is_paused else last_turn

    def is_from_target(self, message: AssistantTurn) -> bool:
        """A message with `joins` may have signatures of several targets, so it is from none."""
        return (
            message.provider == self._provider.name
            and message.model == self._target.model
            and message.api in (self._provider.api, None)
            and not message.joins
        )

    def _add_user_turn(self, parts: list[InputPart]) -> None:
        if parts:
            self._expects_new_response = True
            self.turns.append(NormalizedUserTurn(parts))

    def _add_tool_result(self, message: ToolResultMessage, index: int) -> None:
        call = self._calls.pop_call(message.tool_call_id)
        if call is None:
            self.may_have_media = True
            add_unique_warning(
                self.warnings, "A tool result was dropped: no finished call was waiting for it."
            )
            return
        self._expects_new_response = True
        call.is_error = message.is_error is True
        content = message.content
        if type(content) is str and content and not content.isspace():
            call.result = content
            return
        parts = self._inputs.convert_content(content, index, in_result=True)
        if any(part.type != "text" for part in parts):
            call.result_parts = parts
        call.result = join_text_parts(parts) or (
            ATTACHED_RESULT_TEXT if call.result_parts else EMPTY_RESULT_TEXT
        )

    def _close_pending_calls(self) -> None:
        """Finalizes the error results of pending calls: a late result would change the prefix."""
        self._expects_new_response = False
        if self._calls.close_pending_calls():
            add_unique_warning(
                self.warnings, "A tool call had no result, so it was given an error result."
            )

    def _add_assistant_message(self, message: AssistantTurn) -> None:
        content, rules = message.content, self._history_rules
        is_from_target = self.is_from_target(message)
        turn = NormalizedAssistantTurn([], [])
        files: list[InputPart] = []
        if not self._expects_new_response and self._calls.has_pending_calls:
            self._expects_new_response = self._is_separate_response(message)
        self._last_response_id = message.response_id
        if isinstance(content, str):
            turn.blocks += build_text_parts(content)
            content = []
        elif message.citations and not is_from_target:
            content = join_cited_text(content, message.citations)
        for block in content:
            match block.type:
                case "text":
                    text = block.text
                    if is_from_target and block.signature and self._can_sign_text(text):
                        self.has_references = True
                        turn.blocks.append(TextPart(text, block.signature))
                    elif text and (not text.isspace() or self._follows_cited_text(turn)):
                        turn.blocks.append(TextPart(text))
                case "toolCall":
                    self._add_tool_call(turn, block, is_from_target)
                case "thinking":
                    replays_thinking = is_from_target and not self._without_thinking
                    if replays_thinking and can_replay_thinking(block, message, rules):
                        turn.blocks.append(
                            ThinkingPart(block.thinking, block.signature, bool(block.redacted))
                        )
                case "providerToolCall" | "providerToolResult" | "providerData" | "file":
                    self.may_have_media |= block.type == "file"
                    if not (is_from_target and self._restore_block(turn, block)):
                        self._add_file(turn, block, files)
                case _:
                    assert_never(block)
        if is_from_target:
            turn.is_paused = rules.is_paused(message)
            drop_trailing_thinking(turn.blocks, message, rules)
        if turn.blocks:
            self._add_assistant_turn(turn, message)
        if files:
            self.turns.append(NormalizedUserTurn(files))

    def _can_sign_text(self, text: str) -> bool:
        rules = self._history_rules
        return rules.has_text_signatures and bool(not rules.splits_cited_text or text.strip())

    def _follows_cited_text(self, turn: NormalizedAssistantTurn) -> bool:
        if not (turn.blocks and self._history_rules.splits_cited_text):
            return False
        return turn.blocks[-1].type == "text" and bool(turn.blocks[-1].signature)

    def _restore_block(self, turn: NormalizedAssistantTurn, block: AtomicBlock) -> bool:
        rules = self._history_rules
        if rules.restore_block is None:
            return False
        if self._unpaired_blocks is None:
            self._unpaired_blocks = find_unpaired_blocks(self._request, rules, self.is_from_target)
        value = None if id(block) in self._unpaired_blocks else rules.restore_block(block)
        if value is not None:
            self.has_references = True
            self.tool_history = self.tool_history or ProviderToolHistory({}, {})
            self.tool_history.record_block(block)
            turn.blocks.append(ProviderPart(value))
        return value is not None

    def _add_file(
        self, turn: NormalizedAssistantTurn, block: AtomicBlock, user_parts: list[InputPart]
    ) -> None:
        rules = self._history_rules
        if block.type != "file" or not (part := convert_file(block, self._model_rules, rules)):
            return
        self._inputs.record_file_url(block.url)
        if rules.supports_assistant_files and part.type != "text":
            turn.blocks.append(FilePart(part))
        else:
            user_parts += [TextPart(GENERATED_FILE_TEXT), part]

    def _add_assistant_turn(self, turn: NormalizedAssistantTurn, message: AssistantTurn) -> None:
        self.has_assistant_turns = True
        if self._expects_new_response:
            self._close_pending_calls()
        if self.turns and (last_turn := self.turns[-1]).role == "assistant" and not last_turn.calls:
            self._merge_assistant_turns(last_turn, turn, message)
        else:
            self.turns.append(turn)

    def _is_separate_response(self, message: AssistantTurn) -> bool:
        """Distinguishes a model's response from a fragment of the previous assistant message.

        Some clients send one message per tool call, and all the results after the last of them.
        """
        if message.response_id and self._last_response_id:
            return message.response_id != self._last_response_id
        blocks = () if isinstance(message.content, str) else message.content
        return bool(message.provider) and all(block.type != "toolCall" for block in blocks)

    def _merge_assistant_turns(
        self,
        last_turn: NormalizedAssistantTurn,
        turn: NormalizedAssistantTurn,
        message: AssistantTurn,
    ) -> None:
        if message.provider and not (self._model_rules.prefill or last_turn.is_paused):
            # The request for this response ended with the user turn that `_repair_ends` appends.
            self.turns += [NormalizedUserTurn([TextPart(CONTINUE_TURN_TEXT)]), turn]
        else:
            last_turn.blocks += turn.blocks
            last_turn.calls, last_turn.is_paused = turn.calls, turn.is_paused

    def _add_tool_call(
        self, turn: NormalizedAssistantTurn, block: ToolCall, is_from_target: bool
    ) -> None:
        arguments = block.arguments
        if arguments is None and block.raw_arguments:
            arguments = recover_raw_arguments(block.raw_arguments)
        if arguments is None:
            return
        call = ToolCallPart(
            block.id, self.tool_names[block.name], arguments, None, "", MISSING_RESULT_TEXT, True
        )
        if is_from_target and block.signature:
            call.signature, self.has_references = block.signature, True
        if self._requires_signed_calls and not (call.signature or turn.calls):
            call.signature = PLACEHOLDER_CALL_SIGNATURE
        if self._expects_new_response:
            self._close_pending_calls()
        self._calls.add_call(call, is_from_target)
        turn.blocks.append(call)
        turn.calls.append(call)
