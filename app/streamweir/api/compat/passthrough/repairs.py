"""Repairs the parameters and schemas of a forwarded body, with the translation's own logic."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import msgspec

from streamweir.api.compat.passthrough.outbound_request import OutboundRequest
from streamweir.api.compat.passthrough.rules import PassthroughRules
from streamweir.common.errors import GatewayError
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.providers.encoding.parameters import MAX_SCHEMA_BYTES
from streamweir.providers.encoding.translator import Translator
from streamweir.providers.json_schema import converter
from streamweir.stream.wire import JsonObject

_UNKNOWN_FIELD: Final = re.compile(
    r"extra inputs|unknown (parameter|name|field)|unsupported|not supported|unrecognized", re.I
)
# The first segment of each field path in an error message.
_FIELD_NAME: Final = re.compile(r"(?<![\w.\]])\w+")
_BETA_NAME: Final = re.compile(r"[\w-]+(?:\.[\w-]+)*")
_MAX_BETA_NAMES_LENGTH: Final = 512


@dataclass(frozen=True, slots=True)
class BodyRepairer:
    rules: PassthroughRules
    translator: Translator
    translate_body: Callable[[JsonObject], CompatRequest]

    def replace_rejected_fields(self, outbound: OutboundRequest) -> None:
        """Raises `GatewayError` if a rejected value is also invalid."""
        if names := self.rules.find_rejected_fields(outbound):
            self._replace_fields(outbound, names, *self._translate_fields(outbound, names))

    def repair_from_error(self, outbound: OutboundRequest, message: str) -> None:
        """Changes what the provider's error `message` rejects, if translation would change it."""
        rules, body = self.rules, outbound.body
        if re.search(rf"\b{rules.conversation_field}(\.|\[)\d", message):
            return
        names = [name for name in dict.fromkeys(_FIELD_NAME.findall(message)) if name in body]
        if _UNKNOWN_FIELD.search(message):
            for name in names:
                if name in rules.optional_fields or name not in rules.access.fields:
                    outbound.drop_field(name, "does not accept it")
        # A cloud rejects the whole request if it lacks one of the betas.
        is_beta_rejected = outbound.target.provider.signer and "beta" in message.lower()
        if is_beta_rejected and rules.beta_header in outbound.headers:
            self._drop_betas(outbound, message)
        is_schema_error = "schema" in message.lower()
        if is_schema_error and self._convert_tool_schemas(outbound, message):
            return
        if is_schema_error:
            names = list(body)
        names = [name for name in names if name in rules.parameter_fields and name in body]
        if not names:
            return
        try:
            translated_body, warnings = self._translate_fields(outbound, names)
        except GatewayError:
            return
        # Without a warning, the translation differs only in form, which is not what was rejected.
        if warnings or (is_schema_error and "tools" not in message):
            self._replace_fields(outbound, names, translated_body, warnings)

    def _drop_betas(self, outbound: OutboundRequest, message: str) -> None:
        """Drops the betas that `message` names. If it names none or is a repeat, drops them all."""
        header = self.rules.beta_header
        betas = [beta.strip() for beta in outbound.headers.pop(header).split(",")]
        named_betas = set() if outbound.has_dropped_betas else set(_BETA_NAME.findall(message))
        rejected_betas = named_betas.intersection(betas) or set(betas)
        if kept_betas := [beta for beta in betas if beta not in rejected_betas]:
            outbound.headers[header] = ",".join(kept_betas)
        outbound.has_dropped_betas = True
        names = ", ".join(sorted(rejected_betas))[:_MAX_BETA_NAMES_LENGTH]
        outbound.add_warning(f"`{header}` was dropped for {names}: {outbound.target} rejected it.")

    def _translate_fields(
        self, outbound: OutboundRequest, names: list[str]
    ) -> tuple[JsonObject, list[str]]:
        """Returns the provider's body, and its warnings, for a request with only these fields."""
        rules, body = self.rules, outbound.body
        fields = {name: body[name] for name in (*names, *rules.context_fields) if name in body}
        fields[rules.conversation_field] = rules.placeholder_conversation
        if rules.model_field:
            fields[rules.model_field] = str(outbound.target)
        request = self.translate_body(fields)
        prepared = self.translator.prepare(request, outbound.target, without_summary=True)
        return dict(prepared.body), list(prepared.warnings)

    def _replace_fields(
        self,
        outbound: OutboundRequest,
        names: list[str],
        translated_body: JsonObject,
        warnings: list[str],
    ) -> None:
        for name in names:
            if name in translated_body:
                outbound.body[name] = translated_body[name]
            else:
                outbound.body.pop(name, None)
        for warning in warnings:
            outbound.add_warning(warning)

    def _convert_tool_schemas(self, outbound: OutboundRequest, message: str) -> bool:
        """Returns whether any schema changed."""
        tools, dialect = outbound.body.get("tools"), outbound.model_rules.schema_dialect
        if type(tools) is not list or not re.search("tool|function", message):
            return False
        if len(msgspec.json.encode(tools)) > MAX_SCHEMA_BYTES:
            return False

        def convert_schema(schema: JsonObject, is_strict: bool) -> JsonObject:
            text = msgspec.json.encode(schema)
            if not is_strict:
                return converter.convert_tool_schema(text, dialect)
            try:
                return converter.convert_strict_schema(text, dialect)[0]
            except converter.UnsupportedSchemaError:
                return schema

        converted_tools = [
            self.rules.convert_tool_schemas(tool, convert_schema) if type(tool) is dict else tool
            for tool in tools
        ]
        if converted_tools == tools:
            return False
        outbound.body["tools"] = converted_tools
        outbound.add_warning(f"The tools' schemas were converted: {outbound.target} rejected one.")
        return True
