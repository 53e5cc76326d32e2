"""Calls into pynvml that return None instead of raising, and remember the error code."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, FUNCTION_NOT_FOUND, GPU_IS_LOST, RESET_REQUIRED = 2, 3, 6, 13, 15, 16
NO_SUCH_THING = (INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, FUNCTION_NOT_FOUND)

Field = int | tuple[int, int]
"""A field's id, alone or with the link that it is about."""

_MEMBERS = dict(enumerate(("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")))


class NvmlCalls:
    """The calls about one GPU in one reading. Once the GPU is known to be lost, no more calls are made."""

    def __init__(self) -> None:
        self.errors: set[int] = set()
        self.last_error = 0

    def __call__(self, name: str, *arguments: object) -> Any:
        return self._guarded(getattr(pynvml, f"nvml{name}", None), *arguments)

    def _guarded(self, function: Callable[..., Any] | None, *arguments: object) -> Any:
        if GPU_IS_LOST in self.errors:
            self.last_error = GPU_IS_LOST
            return None
        self.last_error = FUNCTION_NOT_FOUND
        try:
            if function:
                result = function(*arguments)
                self.last_error = 0
                return result
        except pynvml.NVMLError as error:
            self.last_error = error.value
            self.errors.add(error.value)
        except UnicodeError:
            self.last_error = NOT_SUPPORTED
        return None

    def first(self, names: Sequence[str], *arguments: object) -> Any:
        """The answer of the first call that has one."""
        return next((answer for name in names if (answer := self(name, *arguments)) is not None), None)

    def filled(self, name: str, handle: object, structure: str) -> Any:
        """The structure that a call fills in."""
        kind = getattr(pynvml, structure, None)
        if kind is None:
            return None
        result = kind()
        return None if self(name, handle, pynvml.byref(result)) is None else result

    def flag(self, name: str, handle: object) -> bool | None:
        """The answer of a function whose structure is one flag, asked of the library itself.

        pynvml puts a version in front of such a flag, which nvml.h does not have, and so it always answers 0.
        """

        def read() -> bool:
            structure = (ctypes.c_uint * 2)()
            pynvml._nvmlCheckReturn(pynvml._nvmlGetFunctionPointer(f"nvml{name}")(handle, structure))
            return any(structure)

        answer: bool | None = self._guarded(read)
        return answer

    def fields(self, handle: object, wanted: Sequence[Field]) -> dict[Field, float | None]:
        """Many fields in one call. One that the GPU lacks is left out; one that failed this time is None."""
        answers = self("DeviceGetFieldValues", handle, wanted) if wanted else ()
        if answers is None:
            return {} if self.last_error in NO_SUCH_THING else dict.fromkeys(wanted)
        found: dict[Field, float | None] = {}
        for field, answer in zip(wanted, answers, strict=True):
            if not (error := answer.nvmlReturn):
                found[field] = getattr(answer.value, _MEMBERS.get(answer.valueType, ""), None)
            elif error not in NO_SUCH_THING:
                self.errors.add(error)
                found[field] = None
        return found


def total(*terms: float | None) -> float | None:
    """The sum, or None if a term is unknown. A partial sum would look like a counter's reset, and then like growth."""
    known = [term for term in terms if term is not None]
    return sum(known) if known and len(known) == len(terms) else None


def scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor
