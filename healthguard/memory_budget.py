"""Keeps modules that are never used out of the two processes that run on every node.

With TLS and NVIDIA's library, the agent and its NVML child come close to their budget of 60 MB. Libraries import the
modules below and do not need them for our work, and have no option to leave them out. So each function here changes
`sys.modules`, and must be called before those libraries are imported. docs/performance.md has what each one saves.
"""

import sys


def block_unused_modules() -> None:
    """shutil, msgspec and uuid import these if they can, and work without them."""
    _block("bz2", "lzma", "typing_extensions", "_uuid")


def block_ssl() -> None:
    """For an agent that posts over plain HTTP. http.client would load OpenSSL, and works without it."""
    _block("ssl")


def _block(*modules: str) -> None:
    """Python raises ModuleNotFoundError for a module whose entry in `sys.modules` is None."""
    for name in modules:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def defer_ctypes_util() -> None:
    """pynvml imports `ctypes.util.find_library` and never calls it. That module loads subprocess, shutil and tempfile.

    This puts a placeholder in its place, which loads the real module if the function is ever called.
    """

    def find_library(name: str) -> str | None:
        if sys.modules.get("ctypes.util") is placeholder:
            del sys.modules["ctypes.util"]
        from ctypes import util

        return util.find_library(name)

    placeholder = type(sys)("ctypes.util")
    vars(placeholder)["find_library"] = find_library
    sys.modules.setdefault("ctypes.util", placeholder)
