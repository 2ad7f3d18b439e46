"""The passthrough rules of OpenAI's Responses API."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Final

from streamweir.api.compat.openai_common import build_error_event_fields, build_openai_error
from streamweir.api.compat.openai_responses import passthrough_history
from streamweir.api.compat.passthrough.access import (
    AccessTable,
    allow_values,
    classify_names,
    is_private_url,
    is_set,
)
from streamweir.api.compat.passthrough.outbound_request import Inspection, OutboundRequest
from streamweir.api.compat.passthrough.rules import (
    PassthroughRules,
    build_media,
    has_invalid_tool_names,
    is_token_limit,
    parse_json_object,
)
from streamweir.api.compat.response_encoder import encode_named_frame
from streamweir.providers.adapters.openai_responses.encoder import MIN_OUTPUT_TOKENS
from streamweir.providers.decoding.framing import Frame
from streamweir.providers.token_counts import parse_count, parse_object, parse_objects
from streamweir.stream import ErrorInfo, Media
from streamweir.stream.wire import JsonObject

ACCESS_TABLE: Final = AccessTable(
    fields=classify_names(
        unrestricted="""
            model input instructions max_output_tokens max_tool_calls stream stream_options store
            temperature top_p top_logprobs reasoning text tools tool_choice parallel_tool_calls
            include truncation context_management image moderation metadata client_metadata user
            safety_identifier prompt_cache_key prompt_cache_options prompt_cache_retention
            personality
        """,
        restricted="""
            previous_response_id conversation prompt background background_options storage_routing
            access_programs
        """,
    )
    | {"service_tier": allow_values("auto", "default", "flex")},
    nested_fields=classify_names(
        unrestricted="id call_id caller_id url source_website_url thumbnail_url token",
        restricted="""
            file_id file_ids video_id vector_store_ids container_id skill_id connector_id tunnel_id
            server_url approval_request_id comparison_response_id continuation_id
        """,
    )
    | dict.fromkeys(("image_url", "file_url", "audio_url"), is_private_url)
    | {"container": lambda container: isinstance(container, str)},
    object_types={
        "item_reference": is_set,
        # Without its `result`, the provider reads the image from its storage.
        "image_generation_call": lambda item: not (item.get("result") or item.get("error")),
    },
    tools=classify_names(
        unrestricted="""
            function custom namespace tool_search apply_patch local_shell shell computer
            computer_use computer_use_preview web_search web_search_preview code_interpreter
            image_generation programmatic_tool_calling clock video_read
        """,
        restricted="file_search mcp",
    ),
    tool_fields=frozenset({"tools", "add", "definition"}),
    # `annotations` and `results` only name the sources of an earlier response.
    opaque_fields=frozenset(
        {"parameters", "schema", "input_schema", "output_schema", "arguments", "metadata"}
        | {"client_metadata", "annotations", "results"}
    ),
)

_ENCRYPTED_REASONING: Final = "reasoning.encrypted_content"
_MEDIA_FIELDS: Final = {
    "input_image": (("image_url",), "image/png"),
    "computer_screenshot": (("image_url",), "image/png"),
    "image_generation_call": (("result",), "image/png"),
    "input_file": (("file_data", "file_url"), "application/pdf"),
    "input_audio": (("audio_url",), "audio/mpeg"),
}


class ResponsesPassthroughRules(PassthroughRules):
    api = "openai-responses"
    access = ACCESS_TABLE
    request_headers = re.compile(
        r"openai-beta|(session|thread|conversation)[-_]id|originator|version|x-client-request-id"
        r"|x-codex-[\w-]+|x-openai-(subagent|internal-codex-responses-lite)"
    )
    conversation_field = "input"
    placeholder_conversation = "."
    system_field = "instructions"
    parameter_paths: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "max_tokens": ("max_output_tokens",),
        "temperature": ("temperature",),
        "top_p": ("top_p",),
    }
    context_fields = ("reasoning",)
    parameter_fields = ("reasoning", "max_output_tokens", "temperature", "top_p", "text")
    optional_fields = frozenset(
        {"client_metadata", "stream_options", "include", "context_management", "image"}
        | {"max_tool_calls", "prompt_cache_options", "prompt_cache_retention", "service_tier"}
    )
    schema_field = "parameters"
    signature_fields = frozenset({"encrypted_content"})
    response_headers = ("x-request-id", "x-codex-turn-state", "x-reasoning-included")
    opening_event = "response.created"
    warnings_parent = "response"

    def inspect_body(self, body: JsonObject, has_state_grant: bool) -> Inspection:
        inspection = passthrough_history.inspect_input(body, has_state_grant)
        limit = body.get("max_output_tokens")
        inspection.requires_translation |= not (limit is None or is_token_limit(limit, minimum=1))
        # The response would arrive without its usage, and no route can retrieve it later.
        inspection.requires_translation |= bool(
            has_state_grant and body.get("background") and body.get("stream") is not True
        )
        tools = body.get("tools")
        inspection.prefers_translation |= (
            has_invalid_tool_names(tools)
            # These are OpenRouter's extensions.
            or any("cache_control" in part for part in (body, *parse_objects(tools)))
            or not parse_object(body.get("reasoning")).keys().isdisjoint(("enabled", "max_tokens"))
        )
        return inspection

    def repair_history(self, outbound: OutboundRequest) -> None:
        passthrough_history.repair_input(outbound)

    def find_rejected_fields(self, outbound: OutboundRequest) -> list[str]:
        body, rules, names = outbound.body, outbound.model_rules, []
        limit = body.get("max_output_tokens")
        if limit and not MIN_OUTPUT_TOKENS <= limit <= (rules.output_limit or limit):
            names.append("max_output_tokens")
        effort = _get_effort(body)
        if effort and (rules.thinking == "none" or effort not in rules.efforts):
            names.append("reasoning")
        is_thinking = self.may_think(outbound) or (effort == "off" and "off" not in rules.efforts)
        if rules.sampling == "never" or (
            rules.sampling == "without_thinking" and is_thinking and rules.thinking != "none"
        ):
            # The API accepts the default value.
            names += [name for name in ("temperature", "top_p") if body.get(name) not in (None, 1)]
        return names

    def repair_parameters(self, outbound: OutboundRequest) -> None:
        body = outbound.body
        if not outbound.has_state_grant:
            if body.get("store"):
                outbound.add_warning("`store` became false: this key lacks `allow_provider_state`.")
            body["store"] = False
        if outbound.model_rules.thinking == "none" and type(include := body.get("include")) is list:
            body["include"] = [name for name in include if name != _ENCRYPTED_REASONING]

    def may_think(self, outbound: OutboundRequest) -> bool:
        rules, effort = outbound.model_rules, _get_effort(outbound.body)
        return rules.thinking != "none" and (effort != "off" if effort else rules.thinks_by_default)

    def find_media(self, part: JsonObject) -> Media | None:
        part_type = part.get("type")
        if type(part_type) is not str or part_type not in _MEDIA_FIELDS:
            return None
        names, default_type = _MEDIA_FIELDS[part_type]
        return build_media(None, next(filter(None, map(part.get, names)), None), default_type)

    def is_failure_event(self, event: JsonObject) -> bool:
        return event.get("type") in ("error", "response.failed") or bool(event.get("error"))

    def encode_ping(self, opening_frame: Frame | None, last_frame: Frame | None) -> bytes:
        """Repeats the last sequence number, since the provider's next event has the next one."""
        return encode_named_frame(
            "response.in_progress",
            sequence_number=_get_sequence_number(last_frame or opening_frame),
            response=_get_response(opening_frame),
        )

    def encode_failure(
        self,
        error: ErrorInfo,
        opening_frame: Frame | None,
        last_frame: Frame | None,
        is_reported: bool,
    ) -> bytes:
        """The SDKs raise on `error`, and Codex waits for `response.failed`."""
        if is_reported and last_frame and last_frame.event == "response.failed":
            return b""
        details, frames = build_openai_error(error), b""
        sequence_number = _get_sequence_number(last_frame or opening_frame) + 1
        if not is_reported:
            fields = build_error_event_fields(details)
            frames = encode_named_frame("error", sequence_number=sequence_number, **fields)
            sequence_number += 1
        response = _get_response(opening_frame) | {"status": "failed", "error": details}
        return frames + encode_named_frame(
            "response.failed", sequence_number=sequence_number, response=response
        )


def _get_effort(body: JsonObject) -> Any:
    effort = parse_object(body.get("reasoning")).get("effort")
    return "off" if effort == "none" else effort


def _get_sequence_number(frame: Frame | None) -> int:
    event = parse_json_object(frame.data) if frame else {}
    return parse_count(event.get("sequence_number")) or 0


def _get_response(frame: Frame | None) -> JsonObject:
    return parse_object(parse_json_object(frame.data).get("response")) if frame else {}
