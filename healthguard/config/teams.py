"""The configuration's `teams` and `usage`."""

from typing import Annotated

from pydantic import AfterValidator, Field

from healthguard.yamlconf.fields import Duration, Section


def _model(name: str) -> str:
    if not any(letter.isalnum() for letter in name):
        raise ValueError("write words from the GPU's model name, such as 'H100 PCIe'")
    return name


TeamName = Annotated[str, Field(min_length=1, max_length=512, coerce_numbers_to_str=True)]
ModelName = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_model)]


class TeamSection(Section):
    gpus: float = Field(ge=0, le=1e9)
    """How many GPUs it owns."""


class UsageSection(Section):
    quota_for: Duration = 600.0
    """How long a team must be at its quota before the capacity routes are told."""
    peak_tflops: dict[ModelName, Annotated[float, Field(gt=0, le=1e6)]] = {}
    """One GPU's dense BF16 peak, by words of its model's name."""
