"""Imports the modules of a feature at its first use, without blocking the event loop."""

import asyncio
from importlib import import_module
from types import ModuleType
from typing import Final

# Unlike `sys.modules`, it has no module whose import is still running on another thread.
_imported_modules: Final[dict[str, ModuleType]] = {}


async def import_in_thread(name: str) -> ModuleType:
    """Only the first call for `name` suspends."""
    if name not in _imported_modules:
        _imported_modules[name] = await asyncio.to_thread(import_module, name)
    return _imported_modules[name]
