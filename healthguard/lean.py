"""Keeps modules that would never be used out of the processes that run on every node."""

import sys


def go_without(*modules: str) -> None:
    """From now on these fail to import. Only for those that their importers treat as optional."""
    for name in modules:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def defer(module: str, function: str) -> None:
    """`from module import function` then loads the module only when the function is called."""

    def call(*arguments: object) -> object:
        if sys.modules.get(module) is stand_in:
            del sys.modules[module]
        return getattr(__import__(module, fromlist=[function]), function)(*arguments)

    stand_in = type(sys)(module)
    setattr(stand_in, function, call)
    sys.modules.setdefault(module, stand_in)
