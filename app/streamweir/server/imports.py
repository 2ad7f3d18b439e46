"""Process-wide measures that make the server's imports faster and smaller."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec, module_from_spec


@contextmanager
def tune_imports() -> Iterator[None]:
    """Use it around the import of the server, before any thread starts."""
    # The price list does not need the package's downloader, which imports httpx2 (3 MB).
    _defer_package_initialization("genai_prices")
    # Modules and their classes live as long as the process, so collections would find little.
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_gc_enabled:
            gc.enable()


def _defer_package_initialization(name: str) -> None:
    """Lets submodules be imported alone. `__init__.py` runs when one of its names is needed."""
    if name in sys.modules or not (spec := find_spec(name)) or not (loader := spec.loader):
        return
    package = sys.modules[name] = module_from_spec(spec)

    def initialize_package(attribute: str) -> object:
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = initialize_package
