"""Prints docs/reference/settings.md, which it generates from the settings models.

A description is the docstring below a field. This script reads it from the source, because
pydantic's `use_attribute_docstrings` would do so at every start of the gateway.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ByteSize, HttpUrl, SecretStr
from pydantic.fields import FieldInfo

from streamweir.settings.base import SettingsSection
from streamweir.settings.reloading import RESTART_SETTINGS
from streamweir.settings.root import ENV_PREFIX, Settings

INTRODUCTION = """\
<!-- Generated from app/streamweir/settings/ by `make settings-reference`. Do not edit. -->

# Settings

Each setting is listed with its name in `streamweir.toml` and its environment variable. These two
are equivalent:

```toml
[retry]
max_attempts = 2
```

```sh
export STREAMWEIR_RETRY__MAX_ATTEMPTS=2
```

A size is a number of bytes, or text such as `"64 MiB"`. In a variable, write a list or a table as
JSON. The Reload column says whether a [reload](configuration.md#reloading) applies a change.

## Top-level settings
"""
TABLE_HEADER = "| Setting | Type | Default | Reload | Description |\n" + "| --- " * 5 + "|"
# The tables that are keyed by a `provider/model` pattern rather than by a name.
PATTERN_TABLES = ("catalog", "prices")
TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    SecretStr: "secret",
    HttpUrl: "URL",
    ByteSize: "size",
}
BOUND_FORMATS = {
    "ge": "≥{:,}",
    "gt": ">{:,}",
    "le": "≤{:,}",
    "min_length": "length ≥{}",
    "pattern": "`{}`",
}


def read_descriptions(model: type[BaseModel]) -> dict[str, str]:
    """Returns the docstrings of the fields of `model`, including inherited ones, by field name."""
    descriptions = {}
    for cls in reversed(model.__mro__):
        if cls.__module__.startswith("streamweir."):
            (definition,) = ast.parse(inspect.getsource(cls)).body
            for statement_pair in pairwise(definition.body):
                match statement_pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                        descriptions[name] = " ".join(docstring.split())
    return descriptions


def format_bounds(metadata: list[Any]) -> list[str]:
    constraints = [
        constraint
        for item in metadata
        for constraint in (item.metadata if isinstance(item, FieldInfo) else [item])
    ]
    # A later constraint overrides an earlier one of the same kind, as in pydantic.
    bounds = {
        name: template.format(value)
        for name, template in BOUND_FORMATS.items()
        for constraint in constraints
        if (value := getattr(constraint, name, None)) is not None
    }
    if "ge" in bounds:
        bounds.pop("gt", None)
    return list(bounds.values())


def format_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return ", ".join([format_type(arguments[0]), *format_bounds(list(arguments[1:]))])
    if origin in (Union, UnionType):
        return " or ".join(format_type(member) for member in arguments if member is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (list, tuple, dict):
        item_type = format_type(arguments[1 if origin is dict else 0])
        container = "table" if origin is dict else "list"
        return f"{container} of " + (f"({item_type})" if " " in item_type else item_type)
    return "table" if issubclass(annotation, BaseModel) else TYPE_NAMES[annotation]


def format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if isinstance(default, ByteSize):
        default = f"{default.to('MiB'):g} MiB"
    return "unset" if default is None else f"`{json.dumps(default)}`"


def find_table(path: tuple[str, ...], annotation: Any) -> tuple[tuple[str, ...], Any] | None:
    """Returns the path and the model of a field that is a TOML table with its own section."""
    if get_origin(annotation) is dict:
        path = (*path, '"PATTERN"' if path[-1] in PATTERN_TABLES else "NAME")
        annotation = get_args(annotation)[1]
    is_table = inspect.isclass(annotation) and issubclass(annotation, SettingsSection)
    return (path, annotation) if is_table else None


def format_row(path: tuple[str, ...], field: FieldInfo, description: str) -> str:
    variable = ENV_PREFIX + "__".join(path).upper().replace('"', "")
    needs_restart = any(f"{'.'.join(path)}.".startswith(f"{name}.") for name in RESTART_SETTINGS)
    cells = (
        f"`{path[-1]}`<br><sub>`{variable}`</sub>",
        format_type(field.rebuild_annotation()),
        format_default(field),
        "no" if needs_restart else "yes",
        description,
    )
    return f"| {' | '.join(cells)} |"


def generate_lines(model: type[BaseModel], path: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the table of `model`'s settings, then a section for each of its nested tables."""
    descriptions = read_descriptions(model)
    nested_tables = []
    yield TABLE_HEADER
    for name, field in model.model_fields.items():
        if table := find_table((*path, name), field.annotation):
            nested_tables.append(table)
        elif name in descriptions:
            yield format_row((*path, name), field, descriptions[name])
        else:
            raise ValueError(f"{model.__name__}.{name} has no docstring below its definition")
    for table_path, table_model in nested_tables:
        if not table_model.__doc__:
            raise ValueError(f"{table_model.__name__} has no docstring")
        yield f"\n## `[{'.'.join(table_path)}]`\n\n{' '.join(table_model.__doc__.split())}\n"
        yield from generate_lines(table_model, table_path)


def generate_page() -> str:
    return "\n".join([INTRODUCTION, *generate_lines(Settings), ""])


if __name__ == "__main__":
    print(generate_page(), end="")
