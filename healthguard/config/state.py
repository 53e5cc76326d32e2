"""The keys that say where the state is."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, ValidationInfo, ValidatorFunctionWrapHandler, WrapValidator

from healthguard.adapters.store.address import Address, parse
from healthguard.yamlconf.fields import Duration, RelativePath


def state_location(state: Path | Address, url_file: Path | None, password_file: Path | None) -> Path | Address:
    """Where the state is, from the keys `state`, `state_url_file` and `state_password_file`."""
    if isinstance(state, Address):
        return Address(state.url, url_file, password_file)
    return Address(None, url_file, password_file) if url_file else state


def _folder_or_url(value: Any, as_folder: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, str) and "://" in value:
        parse(value.strip())
        return Address(value.strip())
    return as_folder(value)


def _instead_of_state(path: Path | None, info: ValidationInfo) -> Path | None:
    if path and info.data.get("state", DEFAULT_FOLDER) is not DEFAULT_FOLDER:
        raise ValueError("give either 'state' or 'state_url_file'")
    return path


def _for_a_url(path: Path | None, info: ValidationInfo) -> Path | None:
    if path and isinstance(info.data.get("state"), Path) and not info.data.get("state_url_file", True):
        raise ValueError("'state_password_file' needs a postgresql:// URL in 'state' or 'state_url_file'")
    return path


def _lease(seconds: float) -> float:
    if not 1 <= seconds <= 600:
        raise ValueError("a lease is from 1s to 10m")
    return seconds


DEFAULT_FOLDER = Path("/var/lib/healthguard")

if TYPE_CHECKING:
    State = Path | Address
else:
    State = Annotated[RelativePath, WrapValidator(_folder_or_url)]
StateUrlFile = Annotated[RelativePath | None, AfterValidator(_instead_of_state)]
StatePasswordFile = Annotated[RelativePath | None, AfterValidator(_for_a_url)]
LeaseLength = Annotated[Duration, AfterValidator(_lease)]
