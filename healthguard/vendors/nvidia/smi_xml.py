"""Reads `nvidia-smi -q -x`.

It does not use an XML parser, because what nvidia-smi prints is often not XML: process names are not escaped and can
hold any bytes, errors appear between the elements, and a hung GPU leaves the rest unwritten. A parser would give up on
all GPUs. No DTD is read, and no entity of the file's own is expanded.
"""

import re
from collections.abc import Iterator

from healthguard.vendors.nvidia.smi_layouts import DEEPEST, FAILURE, HEADINGS, SmiCell, SmiGpu, SmiSnapshot, key

_START = re.compile(r"<nvidia_smi_log\s*>|<gpu id=\"[0-9a-f]{4,8}:", re.IGNORECASE)
_TOKEN = re.compile(
    r"<(?:process_name>(?P<process>.{0,4096}?)(?:</process_name>|(?=<used_memory>|<process_name>)|\Z)"
    r"|!--.*?(?:-->|\Z)"
    # Most of a file is the list of supported clocks.
    r"|(?:/?(?:supported_(?:mem|graphics)_clock|value)>[^<]*+(?:<(?=/?(?:supported_[mg]|value>)))?)++"
    r"|(?P<end>/?)(?P<tag>\w{1,100}+)(?P<attributes>[^<>]{0,200}+)>(?P<text>[^<]*+))",
    re.DOTALL | re.IGNORECASE,
)
_ID = re.compile(r"\bid\s*=\s*[\"']([^\"']*)")
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|#[0-9]{1,6}|#x[0-9a-fA-F]{1,5});")


def read_xml(text: str) -> Iterator[SmiSnapshot]:
    if not (start := _START.search(text)):
        return
    snapshot, gpu = SmiSnapshot(), None
    is_open = False
    path: list[str] = []
    """The open elements inside the GPU's."""
    value: str | None = None
    """The text of the innermost open element, while it has no children."""
    line, counted = 1, 0
    for token in _TOKEN.finditer(text, start.start()):
        line, counted = line + text.count("\n", counted, token.start()), token.start()
        name = key(token["tag"] or "")
        if token["process"] is not None and gpu:
            gpu.cells.append(SmiCell("".join(path) + "processname", _plain(token["process"]), line))
            value = None
        elif name == "nvidiasmilog" or (name == "timestamp" and not token["end"] and not gpu and snapshot.entries):
            if snapshot.entries or token["end"]:
                yield _ended(snapshot, line if gpu else None)
            snapshot, gpu, is_open = SmiSnapshot(), None, not token["end"]
        elif name == "gpu":
            gpu, path, value = None, [], None
            if not token["end"] and (address := _ID.search(token["attributes"])):
                snapshot.entries.append(gpu := SmiGpu([SmiCell("id", address[1], line)], line))
            elif not token["end"] and is_open:
                snapshot.entries.append(gpu := SmiGpu([], line))
        elif not gpu:
            if name in HEADINGS and not token["end"]:
                snapshot.take_heading(name, token["text"])
        elif token["end"]:
            if path[-1:] != [name] and not snapshot.problems:
                snapshot.problems.append((line, f"the XML is damaged: </{token['tag']}> does not match the open tag"))
            elif path[-1:] == [name] and value is not None:
                gpu.cells.append(SmiCell("".join(path), _plain(value), line))
            if name in path:
                del path[len(path) - 1 - path[::-1].index(name) :]
            value = None
        elif name and token["attributes"].endswith("/"):
            gpu.cells.append(SmiCell("".join(path) + name, "", line))
            value = None
        elif name and len(path) < DEEPEST:
            path.append(name)
            value = token["text"]
    if is_open or snapshot.entries:
        yield _ended(snapshot, text.rstrip().count("\n") + 1 if is_open or gpu else None)


def _ended(snapshot: SmiSnapshot, cut_at: int | None) -> SmiSnapshot:
    if cut_at:
        snapshot.query = "a part"
        snapshot.problems.append((cut_at, "the XML is cut off: it has no </nvidia_smi_log>"))
    return snapshot


def _plain(text: str) -> str:
    text = FAILURE.sub("", text) if "\n" in text else text
    return " ".join(_ENTITY.sub(_unescaped, text).split())


def _unescaped(entity: re.Match[str]) -> str:
    from html import unescape

    return unescape(entity[0])
