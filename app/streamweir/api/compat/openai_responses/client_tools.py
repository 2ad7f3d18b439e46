"""The tools that OpenAI defines and the client runs, described as functions for every target."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from streamweir.api.compat.client_tools import (
    INTEGER,
    STRING,
    FunctionDefinition,
    build_array_schema,
    build_enum_schema,
    build_object_schema,
    describe_schema,
)
from streamweir.api.compat.request_builder import Content
from streamweir.api.compat.request_schema import (
    NO_FILES_MESSAGE,
    RequestStruct,
    build_media_block,
    build_unsupported_error,
    parse_call_arguments,
    validate_body,
)
from streamweir.stream.wire import JsonObject


class ClientTool(NamedTuple):
    definition: FunctionDefinition
    id_prefix: str
    # The field of the call item that holds the function's arguments.
    arguments_field: str
    # The required arguments that a model may omit.
    default_arguments: JsonObject
    # The other required fields of the call item.
    item_fields: JsonObject = {}  # noqa: RUF012

    def get_arguments(self, call_item: JsonObject) -> JsonObject:
        """Returns the declared arguments. Of several `actions`, only the first is read."""
        arguments = call_item.get(self.arguments_field) or call_item.get("actions")
        arguments = arguments[0] if arguments and isinstance(arguments, list) else arguments
        properties = self.definition.parameters["properties"]
        return {
            name: value
            for name, value in (parse_call_arguments(arguments) or {}).items()
            if name in properties and value is not None
        }


class _CommandResult(RequestStruct):
    stdout: str | None = None
    stderr: str | None = None
    outcome: JsonObject | None = None


class _Screenshot(RequestStruct):
    image_url: str | None = None


class _ToolOutput(RequestStruct):
    output: str | list[_CommandResult] | _Screenshot | None


_POINT: Final = build_object_schema("x", "y", x=INTEGER, y=INTEGER)
_COMPUTER: Final = ClientTool(
    FunctionDefinition(
        "Performs one mouse or keyboard action, and returns a screenshot.",
        build_object_schema(
            "type",
            type=build_enum_schema(
                "screenshot click double_click drag keypress move scroll type wait"
            ),
            x=INTEGER,
            y=INTEGER,
            button=describe_schema(
                build_enum_schema("left right wheel back forward"), "Required for click."
            ),
            path=build_array_schema(_POINT, "drag: the points in order."),
            keys=build_array_schema(STRING, "keypress: the keys, pressed together."),
            scroll_x=INTEGER,
            scroll_y=INTEGER,
            text=describe_schema(STRING, "type: the text."),
        ),
    ),
    "cu",
    "action",
    {},
    {"pending_safety_checks": []},
)
# By function name. The call item has the type `{name}_call`, and its result `{name}_call_output`.
CLIENT_TOOLS: Final[Mapping[str, ClientTool]] = {
    "apply_patch": ClientTool(
        FunctionDefinition(
            "Creates, updates or deletes one file.",
            build_object_schema(
                "type",
                "path",
                type=build_enum_schema("create_file update_file delete_file"),
                path=STRING,
                diff=describe_schema(
                    STRING,
                    "create_file: every line of the file, prefixed with `+`. update_file: hunks "
                    "without file headers or line numbers. A hunk starts with a line `@@`, and "
                    "its lines start with a space (context), `-` (removed) or `+` (added).",
                ),
            ),
        ),
        "apc",
        "operation",
        {},
    ),
    "local_shell": ClientTool(
        FunctionDefinition(
            "Runs a program on the user's machine, and returns its output.",
            build_object_schema(
                "command",
                command=build_array_schema(STRING, 'The argv, such as ["bash", "-lc", "ls"].'),
                working_directory=STRING,
                timeout_ms=INTEGER,
            ),
        ),
        "lsh",
        "action",
        {"type": "exec", "env": {}},
    ),
    "shell": ClientTool(
        FunctionDefinition(
            "Runs shell commands on the user's machine, and returns the output of each.",
            build_object_schema(
                "commands",
                commands=build_array_schema(STRING, "The command lines, in order."),
                timeout_ms=INTEGER,
                max_output_length=INTEGER,
            ),
        ),
        "sh",
        "action",
        {},
    ),
    "computer": _COMPUTER,
}
CLIENT_TOOL_BY_CALL_TYPE: Final = {f"{name}_call": name for name in CLIENT_TOOLS}
CLIENT_OUTPUT_TYPES: Final = frozenset(f"{name}_call_output" for name in CLIENT_TOOLS)


def get_client_tool_name(tool_type: str) -> str | None:
    name = "computer" if tool_type in ("computer_use_preview", "computer_use") else tool_type
    return name if name in CLIENT_TOOLS else None


def parse_client_tool_output(output: Any) -> Content:
    output = validate_body({"output": output}, _ToolOutput, {}).output
    if isinstance(output, _Screenshot):
        if not output.image_url:
            raise build_unsupported_error("A screenshot without `image_url`", NO_FILES_MESSAGE)
        return [build_media_block("image", output.image_url)]
    if isinstance(output, list):
        return "\n\n".join(map(_format_command_result, output))
    return output or ""


def _format_command_result(result: _CommandResult) -> str:
    outcome = result.outcome or {}
    is_timeout = outcome.get("type") == "timeout"
    status = "Timed out." if is_timeout else f"Exit code: {outcome.get('exit_code')}"
    stderr = result.stderr and f"stderr:\n{result.stderr}"
    return "\n".join(filter(None, (result.stdout, stderr, status)))
