"""The passthrough rules of Anthropic's Messages API."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Final

from starlette.requests import Request

from streamweir.api.compat.anthropic_messages import passthrough_history
from streamweir.api.compat.anthropic_messages.errors import encode_error_frame
from streamweir.api.compat.anthropic_messages.request import (
    BILLING_HEADER_PREFIX,
    MIN_THINKING_BUDGET,
)
from streamweir.api.compat.passthrough.access import (
    AccessTable,
    allow_values,
    classify_names,
    is_private_url,
)
from streamweir.api.compat.passthrough.outbound_request import Inspection, OutboundRequest
from streamweir.api.compat.passthrough.rules import (
    PassthroughRules,
    build_media,
    has_invalid_tool_names,
    is_token_limit,
)
from streamweir.api.compat.response_encoder import encode_named_frame
from streamweir.providers.decoding.framing import Frame
from streamweir.providers.provider import UrlReplacement
from streamweir.providers.token_counts import parse_object, parse_objects
from streamweir.stream import ErrorInfo, Media
from streamweir.stream.wire import JsonObject

ACCESS_TABLE: Final = AccessTable(
    fields=classify_names(
        unrestricted="""
            model messages system max_tokens stream stop_sequences temperature top_p top_k thinking
            tools tool_choice output_config output_format cache_control metadata context_management
            compaction server_timeout_minutes
        """,
        restricted="""
            container mcp_servers thread resumption fallbacks fallback_credit_token billing_policy
            user_profile_id workspace_id betas diagnostics
        """,
    )
    | {
        "service_tier": allow_values("auto", "standard_only"),
        "speed": allow_values("standard"),
        "inference_geo": allow_values("global"),
    },
    dropped_fields=frozenset({"diagnostics", "fallbacks", "betas"}),
    nested_fields=classify_names(
        unrestricted="id tool_use_id tool_id user_id tab_id download_id url",
        restricted="file_id skill_id previous_message_id token authorization_token",
    ),
    object_types={"url": lambda source: is_private_url(source.get("url"))},
    tools=classify_names(
        unrestricted="""
            custom bash text_editor memory computer computer_toolset browser_toolset wait
            web_search web_fetch code_execution tool_search_tool_bm25 tool_search_tool_regex
            tool_reference
        """,
        restricted="mcp_toolset advisor",
    ),
    tool_fields=frozenset({"tools", "definition"}),
    opaque_fields=frozenset({"input", "input_schema", "input_examples", "schema"}),
    model_tools=frozenset({"advisor"}),
    model_list_fields=("fallbacks",),
    # These only name a file that the provider's code execution has written.
    opaque_types=("code_execution_output", "bash_code_execution_output"),
)

# Later API versions reject sampling parameters.
_SAMPLING_VERSION: Final = "2023-06-01"
# The models up to 4.6, which accept sampling parameters but no system role in `messages`.
_LEGACY_MODEL: Final = re.compile(r"claude-(3|[a-z]+-4(?!-[7-9]))")
_SAMPLING_FIELDS: Final = ("temperature", "top_p", "top_k")
_BUDGET_AND_EFFORT_MODEL: Final = re.compile(r"claude-[a-z]+-4-6")


class MessagesPassthroughRules(PassthroughRules):
    api = "anthropic-messages"
    access = ACCESS_TABLE
    request_headers = re.compile(r"anthropic-(version|beta)|x-claude-code-[\w-]+|x-app")
    alternate_key_header = "x-api-key"
    conversation_field = "messages"
    placeholder_conversation: ClassVar[Any] = [{"role": "user", "content": "."}]
    system_field = "system"
    volatile_prefixes = (BILLING_HEADER_PREFIX,)
    parameter_paths: ClassVar[Mapping[str, tuple[str, ...]]] = {
        name: (name,) for name in ("max_tokens", "temperature", "top_p")
    }
    context_fields = ("max_tokens", "thinking", "output_config")
    parameter_fields = (*context_fields, *_SAMPLING_FIELDS)
    optional_fields = frozenset(
        {"context_management", "diagnostics", "server_timeout_minutes", "service_tier", "speed"}
        | {"inference_geo", "cache_control"}
    )
    beta_header = "anthropic-beta"
    schema_field = "input_schema"
    signature_fields = frozenset({"signature", "data", "encrypted_index"})
    response_headers = ("request-id",)
    closing_frame = encode_named_frame("message_stop")
    warnings_event = "message_delta"

    def filter_header(self, name: str, value: str) -> str:
        if name != self.beta_header:
            return value
        # An `oauth` beta applies to the client's credentials, which the gateway does not forward.
        return ",".join(beta for beta in value.split(",") if not beta.strip().startswith("oauth"))

    def add_query(
        self, request: Request, replacement: UrlReplacement | None
    ) -> UrlReplacement | None:
        if b"beta=true" not in request.scope["query_string"].split(b"&"):
            return replacement
        old, new = replacement or ("/messages", "/messages")
        return UrlReplacement(old, f"{new}?beta=true")

    def inspect_body(self, body: JsonObject, has_state_grant: bool) -> Inspection:
        inspection = passthrough_history.inspect_messages(body)
        max_tokens, tools = body.get("max_tokens"), body.get("tools")
        inspection.requires_translation |= not (max_tokens is None or is_token_limit(max_tokens))
        stop = body.get("stop_sequences")
        inspection.prefers_translation |= (
            has_invalid_tool_names(tools)
            or any(
                "type" not in tool and "input_schema" not in tool for tool in parse_objects(tools)
            )
            or (type(stop) is list and any(not str(sequence).strip() for sequence in stop))
            or (max_tokens == 0 and _is_prewarm_rejected(body))
        )
        return inspection

    def repair_history(self, outbound: OutboundRequest) -> None:
        passthrough_history.repair_messages(outbound)

    def find_rejected_fields(self, outbound: OutboundRequest) -> list[str]:
        body, limit = outbound.body, outbound.model_rules.output_limit
        names: list[str] = [
            name for name in _SAMPLING_FIELDS if name in body and _rejects_sampling(outbound, name)
        ]
        if body.get("max_tokens") is None or (limit and body["max_tokens"] > limit):
            names.append("max_tokens")
        if _rejects_thinking(outbound):
            names += ["thinking", "output_config"]
        return names

    def repair_parameters(self, outbound: OutboundRequest) -> None:
        body, support = outbound.body, outbound.model_rules.forced_tool_choice
        choice = parse_object(body.get("tool_choice"))
        conflict = None
        if choice.get("type") in ("any", "tool"):
            if support == "never":
                body["tool_choice"] = {**choice, "type": "auto"}
                body["tool_choice"].pop("name", None)
                outbound.add_warning(
                    f"`toolChoice` became auto: {outbound.target} does not support a forced "
                    "tool call."
                )
            elif support == "without_thinking":
                conflict = "does not support a forced tool call while it reasons"
        if _LEGACY_MODEL.search(outbound.target.model):
            passthrough_history.convert_system_messages(outbound)
        passthrough_history.repair_ending(outbound)
        if parse_object(body.get("thinking")).get("type") == "enabled" and (
            conflict := conflict or passthrough_history.find_thinking_conflict(outbound)
        ):
            outbound.drop_field("thinking", conflict)

    def may_think(self, outbound: OutboundRequest) -> bool:
        thinking_type = parse_object(outbound.body.get("thinking")).get("type")
        if thinking_type is None:
            return outbound.model_rules.thinks_by_default
        return thinking_type in ("enabled", "adaptive")

    def prepend_system_prompt(self, system: Any, text: str) -> Any:
        if type(system) is list:
            return [{"type": "text", "text": text}, *system]
        return super().prepend_system_prompt(system, text)

    def find_media(self, part: JsonObject) -> Media | None:
        if part.get("type") not in ("image", "document"):
            return None
        source = parse_object(part.get("source"))
        if source.get("type") not in ("base64", "url"):
            return None
        default_type = "image/png" if part["type"] == "image" else "application/pdf"
        content = source.get("data") or source.get("url")
        return build_media(source.get("media_type"), content, default_type)

    def encode_ping(self, opening_frame: Frame | None, last_frame: Frame | None) -> bytes:
        return encode_named_frame("ping")

    def encode_failure(
        self,
        error: ErrorInfo,
        opening_frame: Frame | None,
        last_frame: Frame | None,
        is_reported: bool,
    ) -> bytes:
        return b"" if is_reported else encode_error_frame(error)


def _is_prewarm_rejected(body: JsonObject) -> bool:
    return bool(
        body.get("stream")
        or body.get("output_format")
        or parse_object(body.get("output_config")).get("format")
        or parse_object(body.get("tool_choice")).get("type") in ("any", "tool")
    )


def _rejects_sampling(outbound: OutboundRequest, name: str) -> bool:
    value = outbound.body[name]
    if name == "temperature" and type(value) in (int, float) and value > 1:
        return True
    if outbound.model_rules.sampling == "always":
        return False
    is_thinking = parse_object(outbound.body.get("thinking")).get("type") in ("enabled", "adaptive")
    if outbound.model_rules.sampling == "never" and not (
        outbound.headers.get("anthropic-version") == _SAMPLING_VERSION
        and _LEGACY_MODEL.search(outbound.target.model)
    ):
        return True
    return is_thinking and (name, value) != ("temperature", 1)


def _rejects_thinking(outbound: OutboundRequest) -> bool:
    rules, thinking = outbound.model_rules, parse_object(outbound.body.get("thinking"))
    effort = parse_object(outbound.body.get("output_config")).get("effort")
    if effort and rules.thinking == "effort" and effort not in rules.efforts:
        return True
    match thinking.get("type"):
        case "enabled":
            budget, max_tokens = thinking.get("budget_tokens"), outbound.body.get("max_tokens")
            accepts_budget = rules.thinking == "budget" or _BUDGET_AND_EFFORT_MODEL.search(
                outbound.target.model
            )
            # With interleaved thinking, the budget covers a whole tool loop.
            is_bounded = max_tokens and "interleaved" not in outbound.headers.get(
                "anthropic-beta", ""
            )
            return (
                not accepts_budget
                or type(budget) is not int
                or budget < MIN_THINKING_BUDGET
                or bool(is_bounded and budget >= outbound.body["max_tokens"])
            )
        case "adaptive":
            return rules.thinking != "effort"
        case "disabled":
            return "off" not in rules.efforts or rules.off_as == "between_tools"
        case "between_tools":
            return rules.off_as != "between_tools"
    return False
