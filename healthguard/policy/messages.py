"""Merges the `kernel_messages` of a policy's files with the built-in table.

The rest of the policy treats a message as a code: its kind with the number 0. So a class that a policy gives it is an
entry of `Policy.moved`, and a rule's `kernel` becomes a set of codes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from healthguard.catalogue import Code, message_code
from healthguard.message_table import HOST, builtin_kinds, builtin_meanings
from healthguard.model.errors import Problem, did_you_mean
from healthguard.model.events import EventClass, KernelMessage
from healthguard.model.patterns import compile_pattern, names_in
from healthguard.policy.layers import Layer, Setting, Settings

MAX_PATTERNS = 200
"""The controller sends them in each reply to an agent, and the agent looks for each in every kernel message."""


@dataclass
class Messages:
    kinds: dict[str, str] = field(default_factory=lambda: dict(builtin_kinds()))
    """By name, also of those that are turned off."""
    classes: dict[str, EventClass] = field(
        default_factory=lambda: {kind: meaning.event_class for kind, meaning in builtin_meanings().items()}
    )
    """By kind, without those that are turned off."""
    site: list[KernelMessage] = field(default_factory=list)
    moved: dict[Code, Setting] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def codes(self, entries: Sequence[str]) -> frozenset[Code]:
        """What a rule's `kernel` selects: the messages that it names, and those about the host in its classes."""
        named = {self.kinds.get(entry) for entry in entries}
        return frozenset(
            message_code(kind)
            for kind, event_class in self.classes.items()
            if kind in named or (kind.startswith(f"{HOST}.") and event_class in entries)
        )

    def unknown(self, entries: Sequence[str]) -> Iterator[str]:
        known = [*self.kinds, *EventClass]
        for entry in entries:
            if entry not in known:
                yield f"'{entry}' is no class, and no name of a kernel message{did_you_mean(entry, known)}"


def merge_messages(layers: Sequence[Layer]) -> Messages:
    merged: dict[str, Settings] = {}
    for given in (given for layer in layers for given in layer.messages):
        merged[given["name"].value] = merged.get(given["name"].value, {}) | given
    messages, count = Messages(), 0
    for name, keys in merged.items():
        about = keys["about"].value if "about" in keys else HOST
        kind = messages.kinds.setdefault(name, f"{about}.{name}")
        if any(setting.broken for setting in keys.values()):
            continue
        if problems := [keys[key].problem(f"kernel message '{name}': {why}") for key, why in _mistakes(kind, keys)]:
            messages.problems += problems
            continue
        _add(messages, kind, keys)
        before, count = count, count + sum(len(compile_pattern(text)) for text in _patterns(keys))
        if before <= MAX_PATTERNS < count:
            cause = f"a policy may have at most {MAX_PATTERNS} patterns; each combination of choices counts as one"
            messages.problems.append(keys["pattern"].problem(cause))
    return messages


def _patterns(keys: Settings) -> tuple[str, ...]:
    return tuple(keys["pattern"].value) if "pattern" in keys else ()


def _mistakes(kind: str, keys: Settings) -> Iterator[tuple[str, str]]:
    builtin = builtin_meanings().get(kind)
    if missing := [f"'{key}'" for key in ("pattern", "class", "explanation") if key not in keys and not builtin]:
        hint = "" if "pattern" in keys else did_you_mean(keys["name"].value, builtin_kinds())
        yield "name", f"it changes no earlier message, so it needs {' and '.join(missing)}{hint}"
        return
    if "about" in keys and not kind.startswith(f"{keys['about'].value}."):
        yield "about", "'about' of a built-in message cannot change; add a message with another name"
    if "explanation" in keys:
        known = names_in(" ".join([*_patterns(keys), builtin.description if builtin else ""]))
        for name in sorted(names_in(keys["explanation"].value) - known):
            yield "explanation", f"the explanation shows <{name}>, and no pattern has that word"


def _add(messages: Messages, kind: str, keys: Settings) -> None:
    code = message_code(kind)
    if "enabled" in keys and not keys["enabled"].value:
        # An agent still reports a built-in message, so that it is judged if it is turned on again.
        messages.classes.pop(kind, None)
        messages.moved[code] = Setting(EventClass.BENIGN, keys["enabled"].file, keys["enabled"].line)
        return
    if "class" in keys:
        messages.classes[kind], messages.moved[code] = keys["class"].value, keys["class"]
    if keys.keys() & {"pattern", "explanation"}:
        explanation = keys["explanation"].value if "explanation" in keys else builtin_meanings()[kind].description
        messages.site.append(KernelMessage(kind, _patterns(keys), explanation))
