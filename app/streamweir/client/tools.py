"""Plain functions as tools: the signature is the schema, and the docstring the description."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from streamweir.client.transport import ClientTransport
from streamweir.stream import Media, Text, Tool, ToolCall
from streamweir.stream.messages import InputContent
from streamweir.stream.sessions import ToolResult

ToolDeclaration = Tool | Mapping[str, Any]
Tools = Iterable[Callable[..., Any] | ToolDeclaration]


class ClientToolRegistry:
    def __init__(self, tools: Tools | None) -> None:
        self._functions: dict[str, TypeAdapter[Any]] = {}
        self.declarations = [
            self._register_function(tool) if callable(tool) else tool for tool in tools or ()
        ]

    def can_execute(self, call: ToolCall) -> bool:
        return call.name in self._functions

    async def execute_call(self, call: ToolCall, transport: ClientTransport) -> ToolResult:
        """An exception becomes an error result, so that the model can recover."""
        # Validating a function's arguments also calls it.
        invoke = partial(self._functions[call.name].validate_python, call.arguments)
        try:
            return ToolResult(
                tool_call_id=call.id,
                content=_convert_to_content(await transport.call_function(invoke)),
            )
        except Exception as exception:
            return ToolResult(
                tool_call_id=call.id, content=_format_exception(exception), is_error=True
            )

    def _register_function(self, function: Callable[..., Any]) -> Tool:
        name = getattr(function, "__name__", "")
        if not name.isidentifier():
            raise TypeError(f"A tool needs a name, so define it with `def`: {function!r}")
        adapter = self._functions[name] = TypeAdapter(_wrap_decorated_function(function))
        parameters = adapter.json_schema(schema_generator=_TitlelessSchemaGenerator)
        if parameters.get("type") != "object":
            raise TypeError(f"A tool is called with named arguments, and {name} cannot be.")
        return Tool(name=name, description=inspect.getdoc(function), parameters=parameters)


class _TitlelessSchemaGenerator(GenerateJsonSchema):
    """A title only repeats the argument's name, and costs tokens in every turn."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _wrap_decorated_function(function: Callable[..., Any]) -> Any:
    """A decorator such as `functools.cache` gives an object that pydantic cannot read."""
    if not hasattr(function, "__wrapped__"):
        return function
    return wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def _convert_to_content(value: Any) -> InputContent:
    blocks = value if isinstance(value, list) else [value]
    if blocks and all(isinstance(block, Text | Media) for block in blocks):
        return blocks
    if isinstance(value, str):
        return value
    return json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)


def _format_exception(exception: Exception) -> str:
    if isinstance(exception, ValidationError):
        errors = exception.errors()
        return "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in errors)
    return f"{type(exception).__name__}: {exception}"
