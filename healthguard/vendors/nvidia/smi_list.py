"""The output of `nvidia-smi -L`. It has no readings, and shows only that each GPU answers."""

import re
from collections import Counter

from healthguard.model.report import Gpu, Report
from healthguard.vendors.readings import words

SOURCE = "nvidia-smi -L"

_ROW = re.compile(
    r"GPU (?P<index>\d{1,3}): (?P<model>[^\n(]{1,80}+)"
    r"\(UUID: (?:(?P<uuid>GPU-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})|[^\n)]{0,80}+)\)"
)
_OTHER_OUTPUT = re.compile(r"Link ?\d+[:,]|links are in[aA]ctive|NVIDIA-SMI \d|Product Name|<product_name>")
"""`nvidia-smi nvlink` has the same lines as headings. The table and `-q` say more, and may be of another time."""


def parse_list(text: str, node: str, file: str) -> list[Report]:
    rows = {} if _OTHER_OUTPUT.search(text) else {int(row["index"]): row for row in _ROW.finditer(text)}
    # People replace UUIDs with one placeholder before they share a file.
    uuids = Counter(row["uuid"] for row in rows.values())
    gpus = [
        Gpu(row["uuid"] if uuids[row["uuid"]] == 1 else None, index, model=words(row["model"]), signals={"lost": 0.0})
        for index, row in rows.items()
    ]
    return [Report(node, source=SOURCE, gpus=gpus)] if gpus else []
