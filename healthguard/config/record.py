"""The `record` section."""

import re
from typing import Annotated

from pydantic import Field, PlainValidator

from healthguard.yamlconf.fields import Duration, RelativePath, Section

SMALLEST = 2**20
_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([kmgt])(i?)b?", re.IGNORECASE | re.ASCII)


def read_size(value: object) -> int:
    """Reads a size such as 500MB as bytes. Raises ValueError."""
    found = _SIZE.fullmatch(str(value).strip())
    if not found:
        raise ValueError("expected a size with its unit, such as 500MB or 10GiB")
    size = int(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2].lower()) + 1))
    if size < SMALLEST:
        raise ValueError("it must be at least 1MiB")
    return size


class RecordSection(Section):
    folder: RelativePath
    max_size: Annotated[int, PlainValidator(read_size)] = 10 * 2**30
    """The size of all the files together."""
    max_age: Annotated[Duration, Field(ge=60)] = 30 * 86400.0
