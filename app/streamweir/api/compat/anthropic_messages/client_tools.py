"""The tools that Anthropic defines and the client runs, as functions for other vendors."""

from collections.abc import Mapping
from typing import Final

from streamweir.api.compat.client_tools import (
    INTEGER,
    STRING,
    FunctionDefinition,
    build_array_schema,
    build_enum_schema,
    build_object_schema,
    describe_schema,
)

_FILE_PARAMETERS: Final = {
    "path": STRING,
    "view_range": build_array_schema(INTEGER, "view: the first and last line, from 1; -1 is EOF."),
    "file_text": describe_schema(STRING, "create: the whole content."),
    "old_str": describe_schema(STRING, "str_replace: exact text that occurs once in the file."),
    "new_str": describe_schema(STRING, "str_replace: the replacement."),
    "insert_line": describe_schema(INTEGER, "insert: the line to insert after; 0 is the start."),
    "insert_text": describe_schema(STRING, "insert: the text."),
}
_LEGACY_EDITOR: Final = FunctionDefinition(
    "Views, creates and edits text files, and lists directories.",
    build_object_schema(
        "command",
        "path",
        command=build_enum_schema("view create str_replace insert undo_edit"),
        **{name: schema for name, schema in _FILE_PARAMETERS.items() if name != "insert_text"}
        | {"new_str": describe_schema(STRING, "str_replace: the replacement. insert: the text.")},
    ),
)
_BASIC_ACTIONS: Final = (
    "screenshot key type mouse_move left_click left_click_drag right_click middle_click "
    "double_click cursor_position"
)
_EXTENDED_ACTIONS: Final = "triple_click left_mouse_down left_mouse_up scroll hold_key wait"
# By versioned type, or by unversioned type for all other versions.
CLIENT_TOOLS: Final[Mapping[str, FunctionDefinition]] = {
    "bash": FunctionDefinition(
        "Runs a command in a persistent bash session, and returns its output.",
        build_object_schema(
            command=describe_schema(STRING, "Required unless `restart` is true."),
            restart={"type": "boolean", "description": "Restarts the session."},
        ),
    ),
    "text_editor_20241022": _LEGACY_EDITOR,
    "text_editor_20250124": _LEGACY_EDITOR,
    "text_editor": FunctionDefinition(
        _LEGACY_EDITOR.description,
        build_object_schema(
            "command",
            "path",
            command=build_enum_schema("view create str_replace insert"),
            **_FILE_PARAMETERS,
        ),
    ),
    "memory": FunctionDefinition(
        "Reads and edits the files under /memories, which persist between conversations. "
        "View that directory before a task, and record progress there.",
        build_object_schema(
            "command",
            command=build_enum_schema("view create str_replace insert delete rename"),
            old_path=describe_schema(STRING, "rename: the source."),
            new_path=describe_schema(STRING, "rename: the destination."),
            **_FILE_PARAMETERS,
        ),
    ),
}


def define_computer_tool(
    tool_type: str, display_size: tuple[int | None, int | None], has_zoom: bool
) -> FunctionDefinition:
    actions = [_BASIC_ACTIONS]
    if tool_type != "computer_20241022":
        actions.append(_EXTENDED_ACTIONS)
    if has_zoom:
        actions.append("zoom")
    return FunctionDefinition(
        "Controls the mouse and keyboard, and takes screenshots. The display is "
        f"{display_size[0]} by {display_size[1]} pixels.",
        build_object_schema(
            "action",
            action=build_enum_schema(" ".join(actions)),
            coordinate=build_array_schema(INTEGER, "[x, y] in pixels."),
            start_coordinate=build_array_schema(INTEGER, "left_click_drag: the start, [x, y]."),
            text=describe_schema(STRING, "The text to type, or keys such as `ctrl+s`."),
            scroll_direction=build_enum_schema("up down left right"),
            scroll_amount=INTEGER,
            duration={"type": "number", "description": "hold_key and wait: seconds."},
            region=build_array_schema(INTEGER, "zoom: [left, top, right, bottom]."),
        ),
    )
