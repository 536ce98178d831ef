"""Public names whose modules are imported on first use, so that a program does not pay for what it never needs."""

import sys
from collections.abc import Callable
from importlib import import_module


def lazy_names(package: str, **modules: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return the `__getattr__` and `__dir__` of a package. `modules` gives each name's module, relative to it."""
    namespace = vars(sys.modules[package])

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(import_module(modules[name], package), name)
        return namespace[name]

    return load, lambda: sorted({*namespace, *modules})
