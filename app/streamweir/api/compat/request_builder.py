"""Builds a native request from a protocol's request as plain data, then validates it once."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TypeVar

from streamweir.api.compat.request_schema import (
    CacheableStruct,
    CompatRequestBody,
    UnsupportedField,
    add_system_tags,
    build_media_block,
    require_field,
    validate_body,
)
from streamweir.api.compat.signature_envelope import (
    ATOMIC_BLOCK_TYPES,
    SignatureEnvelope,
    SignatureOrigin,
    decode_signature_envelope,
    is_signature_envelope,
)
from streamweir.common.data_urls import (
    remove_data_url_header,
)
from streamweir.common.errors import GatewayError
from streamweir.common.message_structs import validate_request
from streamweir.gateway.routing import ModelRouter
from streamweir.gateway.signature_origins import SignatureOrigins
from streamweir.providers.encoding.cache_markers import (
    ANCHOR_LENGTH,
    END_ANCHOR,
    CacheAnchor,
    get_content_anchor,
)
from streamweir.providers.encoding.compat_options import CompatOptions, CompatRequest
from streamweir.providers.encoding.parameters import THINKING_BUDGETS
from streamweir.providers.provider import Target
from streamweir.settings.limits import Limits
from streamweir.settings.providers import Api
from streamweir.stream.request import ProviderToolType
from streamweir.stream.wire import JsonObject

Item = TypeVar("Item")
BodyT = TypeVar("BodyT", bound=CompatRequestBody)
Content = str | list[JsonObject]


def parse_items(name: str, items: Iterable[Item], parse_item: Callable[[Item], object]) -> None:
    """Parses each item of the list field `name`, and adds the item's index to any error."""
    for index, item in enumerate(items):
        try:
            parse_item(item)
        except GatewayError as error:
            raise GatewayError(error.info.code, f"In `{name}[{index}]`: {error}") from None


class RequestBuilder:
    def __init__(self, router: ModelRouter, limits: Limits) -> None:
        self.fields: JsonObject = {}
        self.tools: dict[str, JsonObject] = {}
        self.provider_tools: dict[ProviderToolType, JsonObject] = {}
        self.compat_options = CompatOptions()
        self._markers = self.compat_options.cache.markers
        # The issuers of the raw signatures that passthrough responses contained.
        self.signature_origins: SignatureOrigins | None = None
        self._router, self._limits = router, limits
        self._messages: list[JsonObject] = []
        self._signed_turns: list[JsonObject] = []
        self._has_assistant_turn = False
        # The blocks of the open assistant turn. A message with another role closes the turn.
        self._turn_blocks: list[JsonObject] | None = None
        self._turn_origin: SignatureOrigin | None = None
        self._pending_call_signature: SignatureEnvelope | None = None

    def parse_common_fields(
        self,
        values: JsonObject,
        struct_type: type[BodyT],
        unsupported_fields: Mapping[str, UnsupportedField],
        apis: tuple[Api, ...],
    ) -> BodyT:
        """Parses the fields that all protocols share. Unknown fields pass through to `apis`."""
        body = validate_body(values, struct_type, unsupported_fields)
        self.fields |= {"model": body.model, "temperature": body.temperature, "topP": body.top_p}
        known_fields = struct_type.__struct_fields__
        self.compat_options.passthrough_apis = apis
        self.compat_options.passthrough_fields = {
            name: value
            for name, value in values.items()
            if name not in known_fields and name not in unsupported_fields and value is not None
        }
        if body.cache_control:
            self._markers[END_ANCHOR] = body.cache_control.ttl
        return body

    def forward_unknown_fields(self, values: JsonObject, name: str, *parsed_fields: str) -> None:
        """Passes through the fields of the object `name` that are not in `parsed_fields`."""
        if not isinstance(nested_values := values.get(name), dict):
            return
        if unknown := {
            key: value
            for key, value in nested_values.items()
            if key not in parsed_fields and value is not None
        }:
            self.compat_options.passthrough_fields[name] = unknown

    def add_warning(self, warning: str) -> None:
        if warning not in self.compat_options.warnings:
            self.compat_options.warnings.append(warning)

    def warn_field_dropped(self, field: str, owner: str) -> None:
        self.add_warning(f"The `{field}` of {owner} was not sent.")

    def add_cross_vendor_warning(self, warning: str) -> None:
        if warning not in self.compat_options.cross_vendor_warnings:
            self.compat_options.cross_vendor_warnings.append(warning)

    def warn_vendor_fields(self, fields: Iterable[str], owner: str) -> None:
        """Reports `fields` if the target is not the client's own vendor."""
        for field in fields:
            self.add_cross_vendor_warning(f"The `{field}` of {owner} was not sent.")

    def require_messages(self) -> None:
        if not self._messages:
            raise GatewayError("invalid_request", "There is nothing to answer: send a message.")

    def discard_conversation(self) -> None:
        """Removes all messages but the system prompt, as a compaction block specifies."""
        self._messages = [message for message in self._messages if message["role"] == "system"]
        self._turn_blocks = None

    def build(self) -> CompatRequest:
        for turn in self._signed_turns:
            if _is_truncated_turn(turn["content"]):
                turn["stopReason"] = "length"
        self.require_messages()
        if self._markers and self.fields.get("cache") != "long":
            is_long = any(map(self.compat_options.cache.is_long, self._markers.values()))
            self.fields["cache"] = "long" if is_long else "short"
        if self.compat_options.is_prewarm:
            self.fields["maxTokens"] = 1
            self.fields.setdefault("cache", "short")
        if self.provider_tools:
            self.fields["providerTools"] = list(self.provider_tools.values())
        tools = list(self.tools.values()) or None
        collected_fields = {
            "messages": self._messages,
            "tools": tools,
            "extras": self.compat_options,
        }
        return validate_request(CompatRequest, self.fields | collected_fields)

    def add_tool(
        self,
        name: str,
        description: str | None,
        schema: JsonObject | None,
        strict: bool | None,
        *,
        deferred: bool = False,
    ) -> None:
        """Replaces any earlier tool with the same `name`."""
        definition = {"description": description, "parameters": schema, "strict": strict}
        self.tools[name] = {"name": name, **definition}
        if deferred:
            self.tools[name]["deferred"] = True
        # The body parser counts only top-level tools, not those in namespaces and messages.
        if len(self.tools) > (limit := self._limits.tools):
            raise GatewayError("too_large", f"There are over {limit} tools (limits.tools).")

    def add_provider_tool(
        self,
        tool_type: ProviderToolType,
        *,
        max_uses: int | None = None,
        allowed_domains: list[str] | None = None,
        blocked_domains: list[str] | None = None,
    ) -> None:
        """A target without `webSearch` only warns, because agents offer it in every request."""
        self.provider_tools[tool_type] = {
            "type": tool_type,
            "maxUses": max_uses,
            "allowedDomains": allowed_domains or None,
            "blockedDomains": blocked_domains or None,
        }
        if tool_type == "webSearch":
            self.compat_options.optional_provider_tools.add(tool_type)

    def require_provider_tool(self, tool_type: ProviderToolType) -> None:
        """Forces a call of `tool_type` by removing every other tool."""
        if tool_type not in self.provider_tools:
            raise GatewayError(
                "invalid_request", "`tool_choice` names a tool that is not in `tools`."
            )
        self.tools, self.provider_tools = {}, {tool_type: self.provider_tools[tool_type]}
        self.fields["toolChoice"] = "required"

    def mark_tool_loaded(self, name: str) -> None:
        """A tool that a search has returned is no longer deferred."""
        self.tools.get(name, {}).pop("deferred", None)

    def set_reasoning_effort(self, effort: str | None) -> None:
        if effort:
            self.fields["reasoning"] = "off" if effort == "none" else effort

    def set_reasoning_budget(self, budget: int) -> None:
        """Also sets the highest effort within `budget`, for models that accept no budget."""
        self.compat_options.thinking_budget = budget = max(budget, THINKING_BUDGETS["minimal"])
        self.set_reasoning_effort(
            [level for level, tokens in THINKING_BUDGETS.items() if tokens <= budget][-1]
        )

    def add_cache_marker(self, part: CacheableStruct, anchor: CacheAnchor) -> None:
        if marker := part.cache_control or part.prompt_cache_breakpoint:
            self._markers[anchor] = marker.ttl
            self.compat_options.cache.has_breakpoints |= not part.cache_control

    def add_content_cache_marker(self, part: CacheableStruct, source: str) -> None:
        """`source` is the part's text, data or URL."""
        if part.cache_control or part.prompt_cache_breakpoint:
            self.add_cache_marker(part, get_content_anchor(source))

    def add_last_block_cache_marker(self, owner: CacheableStruct) -> None:
        """Applies a marker of `owner`, which was just parsed, to the end of the history."""
        if not (owner.cache_control or owner.prompt_cache_breakpoint) or not self._messages:
            return
        message = self._messages[-1]
        content = message["content"]
        if message["role"] == "toolResult":
            self.add_cache_marker(owner, _get_result_anchor(message["toolCallId"]))
        elif isinstance(content, str):
            self.add_content_cache_marker(owner, content)
        else:
            self.add_cache_marker(owner, _get_block_anchor(content[-1]) if content else END_ANCHOR)

    def join_text(self, blocks: list[JsonObject]) -> str:
        """A marker on any of `blocks` moves to the joined text."""
        texts = [block.get("text", "") for block in blocks]
        joined = "".join(texts)
        if self._markers:
            anchor = get_content_anchor(joined)
            for text in texts:
                self._move_marker(get_content_anchor(text), anchor)
        return joined

    def add_system_message(self, content: Content) -> None:
        """After an assistant turn, adds a tagged user message to keep the prompt cache valid."""
        if isinstance(content, list):
            for block in content:
                self.add_system_message(require_field(block.get("text"), "text"))
        elif not self._has_assistant_turn:
            self._messages.append({"role": "system", "content": content})
        elif content.strip():
            tagged = add_system_tags(content)
            self._move_marker(get_content_anchor(content), get_content_anchor(tagged))
            self.add_user_message(tagged)

    def add_user_message(self, content: Content) -> None:
        self._turn_blocks = None
        self._messages.append({"role": "user", "content": content})

    def add_tool_result(self, call_id: str, content: Content, is_error: bool | None = None) -> None:
        message: JsonObject = {"role": "toolResult", "toolCallId": call_id, "content": content}
        if is_error:
            message["isError"] = True
        if self._markers and isinstance(content, list):
            # The parts of a result are joined, so only its end can be marked.
            for anchor in map(_get_block_anchor, content):
                if anchor != END_ANCHOR:
                    self._move_marker(anchor, _get_result_anchor(call_id))
        self._turn_blocks = None
        self._messages.append(message)

    def add_assistant_text(self, text: str, envelope: SignatureEnvelope | None = None) -> None:
        (self._turn_blocks or self._open_turn()).append({"type": "text", "text": text})
        if envelope:
            self._sign_last_block(envelope)

    def mark_text_cited(self) -> None:
        """Lets other models receive the last block joined with the text that it was split from."""
        turn = self._messages[-1]
        turn.setdefault("citations", []).append({"contentIndex": len(turn["content"]) - 1})

    def mark_turn_paused(self, raw_stop_reason: str) -> None:
        """Requests carry no stop reason, but only a paused last turn ends in a provider tool."""
        if self._turn_blocks and self._turn_blocks[-1]["type"].startswith("providerTool"):
            self._messages[-1]["rawStopReason"] = raw_stop_reason

    def add_assistant_file(
        self, source: str, mime_type: str = "", envelope: SignatureEnvelope | None = None
    ) -> None:
        """`source` is a URL, a data URL or bare base64."""
        media = build_media_block("image", source, mime_type=mime_type)
        if data := media.get("data"):
            data = remove_data_url_header(data)
        if envelope and envelope.kind == "file":
            self.add_envelope_block(envelope, data)
        else:
            file = {"mimeType": media["mimeType"], "data": data, "url": media.get("url")}
            self.add_atomic_block({"type": "file", **file})

    def add_tool_call(
        self,
        call_id: str,
        name: str,
        arguments: JsonObject | None,
        envelope: SignatureEnvelope | None = None,
    ) -> None:
        block = {"type": "toolCall", "id": call_id, "name": name, "arguments": arguments}
        (self._turn_blocks or self._open_turn()).append(block)
        if envelope := envelope or self._pending_call_signature:
            self._pending_call_signature = None
            self._sign_last_block(envelope)

    def add_thinking(self, text: str, envelope: SignatureEnvelope | None) -> None:
        """Drops thinking without an `envelope`. A `toolCall` envelope signs the next tool call.

        The envelope of an atomic block restores that block, so thinking can carry any block.
        """
        if envelope is None:
            return
        if envelope.kind in ATOMIC_BLOCK_TYPES:
            self.add_envelope_block(envelope)
        elif envelope.kind == "toolCall":
            self._pending_call_signature = envelope
        else:
            redacted = envelope.kind == "redacted" or None
            block = {"type": "thinking", "thinking": text, "redacted": redacted}
            (self._turn_blocks or self._open_turn()).append(block)
            self._sign_last_block(envelope)

    def add_envelope_block(self, envelope: SignatureEnvelope, data: str | None = None) -> None:
        """Restores an atomic block. `data` is a file's base64 content, which `envelope` omits."""
        block = envelope.decode_block()
        if block is None:
            return
        if envelope.kind == "file" and not (block.get("url") or block.get("fileId")):
            if not data:
                return
            block["data"] = data
        self.add_atomic_block(block, envelope.origin)

    def attach_envelope_data(self, envelope: SignatureEnvelope) -> None:
        """Adds `providerData` that came outside the history to the last turn from its origin."""
        block = envelope.decode_block() if envelope.kind == "providerData" else None
        for turn in reversed(self._signed_turns) if block else ():
            if envelope.origin == (turn["provider"], turn["api"], turn["model"]):
                turn["content"].append(block)
                return

    def add_atomic_block(self, block: JsonObject, origin: SignatureOrigin | None = None) -> None:
        """`block` has the wire form. Its `signature` is kept only if `origin` is the turn's."""
        signature = block.get("signature")
        turn_origin = self._turn_origin if self._turn_blocks else None
        if block["type"] == "providerData" and (
            origin is None or origin != (turn_origin or origin)
        ):
            return
        (self._turn_blocks or self._open_turn()).append(block | {"signature": None})
        if origin:
            self._sign_last_block(SignatureEnvelope(origin, block["type"], signature=signature))

    def parse_signature(
        self, token: str | None, *apis: Api, redacted: bool = False
    ) -> SignatureEnvelope | None:
        """Decodes an envelope, or attributes a raw signature to the first target with `apis`."""
        if token and is_signature_envelope(token):
            return decode_signature_envelope(token)
        origin = self.find_origin(*apis, token=token)
        return origin and SignatureEnvelope(
            origin, "redacted" if redacted else "thinking", signature=token
        )

    def find_origin(self, *apis: Api, token: str | None = None) -> SignatureOrigin | None:
        """Returns the turn's origin if it has one of `apis`, or else the first such target.

        If the provider that issued the raw signature `token` is known, no other is returned.
        """
        if self.is_turn_from_api(*apis):
            return self._turn_origin
        origins = self.signature_origins
        issuers = origins.find_providers(token) if origins and token else ()
        targets = (
            target
            for target in self._targets
            if target.provider.api in apis and (not issuers or target.provider.name in issuers)
        )
        return next(map(SignatureOrigin.from_target, targets), None)

    def has_only_targets_with_api(self, api: Api) -> bool:
        return all(target.provider.api == api for target in self._targets)

    def is_turn_from_api(self, *apis: Api) -> bool:
        """Whether the current assistant turn is known to come from one of `apis`."""
        return bool(self._turn_blocks and self._turn_origin and self._turn_origin.api in apis)

    @cached_property
    def _targets(self) -> list[Target]:
        return self._router.resolve_targets(self.fields["model"])

    def _move_marker(self, source: CacheAnchor, destination: CacheAnchor) -> None:
        if source in self._markers:
            self._markers[destination] = self._markers.pop(source)

    def _open_turn(self) -> list[JsonObject]:
        self._turn_blocks, self._turn_origin, self._has_assistant_turn = [], None, True
        self._messages.append({"role": "assistant", "content": self._turn_blocks})
        return self._turn_blocks

    def _sign_last_block(self, envelope: SignatureEnvelope) -> None:
        """Signs the last block. A turn has one origin, that of its first signature."""
        turn = self._messages[-1]
        if self._turn_origin is None:
            self._turn_origin = envelope.origin
            turn |= envelope.origin._asdict()
            self._signed_turns.append(turn)
        if envelope.origin == self._turn_origin:
            turn["content"][-1]["signature"] = envelope.signature


def _get_block_anchor(block: JsonObject) -> CacheAnchor:
    if block["type"] == "toolCall":
        return "call", block["id"][:ANCHOR_LENGTH].partition("|")[0]
    source = block.get("text") or block.get("data") or block.get("url")
    return get_content_anchor(source) if source else END_ANCHOR


def _get_result_anchor(call_id: str) -> CacheAnchor:
    return "result", call_id[:ANCHOR_LENGTH].partition("|")[0]


def _is_truncated_turn(blocks: list[JsonObject]) -> bool:
    """Requests carry no stop reason, but only a truncated turn ends with thinking."""
    return bool(blocks[-1].get("thinking")) or all("thinking" in block for block in blocks)
