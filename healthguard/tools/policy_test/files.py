"""Finds test files, reads them, and chooses the policy that each one tests."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from healthguard.config.files import read_text
from healthguard.config.policies import BUILTIN, builtin_path, policy_files
from healthguard.model.errors import InputError, Problem
from healthguard.model.signals import Registry
from healthguard.policy.compiler import Compiled, compile_layers
from healthguard.policy.layers import Layer, read_layer
from healthguard.policy.rules import Policy
from healthguard.tools.policy_test.sections import SuiteSection
from healthguard.yamlconf.coercion import KeyPath
from healthguard.yamlconf.loader import in_order, validate
from healthguard.yamlconf.tree import YamlList, YamlMapping, YamlNode, parse

BUILTIN_FILE = "builtin.yaml"
_TESTS = (".test.yaml", ".test.yml")
_POLICY_KEY = re.compile(r"""(?m)^(\{.*?)?\W?(rules?|xid_class(es)?)["']?\s*:|^ +["'](rules|xid_classes)["']""")
_TESTS_KEY = re.compile(r"(?m)^tests\s*:")


@dataclass(frozen=True)
class Suite:
    path: Path
    top: YamlMapping
    section: SuiteSection

    def line(self, route: KeyPath) -> int:
        """The line of a value, or of the nearest one around it that the file has."""
        node: YamlNode = self.top
        line = node.line
        for step in route:
            if isinstance(node, YamlList) and isinstance(step, int):
                node = node.items[step]
                line = node.line
            elif isinstance(node, YamlMapping) and isinstance(step, str) and step in node.entries:
                line, node = node.entries[step].line, node.entries[step].node
            else:
                break
        return line


def read_suite(path: Path) -> Suite:
    """Raises InputError with every error in the file."""
    top, problems = parse(read_text(path), str(path))
    if "rules" in top.entries and "tests" not in top.entries:
        message = "this is a policy, not a test file; name its folder, or a *.test.yaml file"
        raise InputError(Problem(str(path), None, message))
    section, errors = validate(top, SuiteSection, path.parent)
    problems += [Problem(str(path), error.line, error.message) for error in errors]
    if problems or section is None:
        raise InputError(*in_order(problems))
    return Suite(path, top, section)


def find(entries: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The test files under the paths, and the policy files among them. Raises InputError if a path has no tests."""
    tests: dict[str, Path] = {}
    policies: list[Path] = []
    for entry in entries:
        path = Path(os.path.expanduser(entry))
        if not entry or not os.path.exists(path):
            raise InputError(Problem(entry or "''", None, "there is no such file or folder"))
        found = [path]
        if path.is_dir():
            files = _walk(path)
            found = [file for file in files if file.name.lower().endswith(_TESTS)]
            others = [file for file in files if file not in found]
            if misnamed := [file for file in others if _has(file, _TESTS_KEY) and _has(file, re.compile("expect:"))]:
                message = "this looks like a test file, and would be read as a policy; end its name in .test.yaml"
                raise InputError(*(Problem(str(file), None, message) for file in misnamed))
            policies += [file for file in others if _has(file, _POLICY_KEY)]
        if not found:
            raise InputError(Problem(entry, None, "the folder holds no tests (*.test.yaml)"))
        tests |= {os.path.realpath(file): file for file in found}
    return list(tests.values()), policies


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(Problem(str(error.filename), None, f"cannot read it: {str(error.strerror).lower()}"))

    files, seen = [], set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(root))
        folders[:] = [n for n in sorted(folders) if n[0] != "." and os.path.realpath(Path(root, n)) not in seen]
        files += [Path(root, name) for name in sorted(names) if _is_yaml(Path(root, name))]
    return files


def _is_yaml(path: Path) -> bool:
    return path.name[0] != "." and path.name.lower().endswith((".yaml", ".yml")) and not path.is_fifo()


def _has(path: Path, key: re.Pattern[str]) -> bool:
    return bool(key.search(read_text(path)))


@dataclass(frozen=True)
class ChosenPolicy:
    policy: Policy
    files: tuple[str, ...]
    origins: dict[str, tuple[str, ...]]
    """The rules that its tests should cover, each with the files that make it."""


class PolicyChooser:
    """Chooses and compiles the policy of each test file. It reads each policy file only once."""

    def __init__(self) -> None:
        self._layers: dict[str, Layer] = {}

    def used(self, path: Path) -> bool:
        return os.path.realpath(path) in self._layers

    def named(
        self, entries: Sequence[str], folder: Path, registry: Registry, builtin: Path | None = None
    ) -> ChosenPolicy:
        """Raises InputError."""
        layers = []
        for entry in entries:
            if entry == BUILTIN:
                layers.append(self._builtin(builtin))
            elif paths := policy_files(entry, folder):
                layers += map(self._layer, paths)
            else:
                raise InputError(Problem(str(folder / entry), None, "the folder holds no policy (*.yaml or *.yml)"))
        return self._chosen(layers, registry)

    def for_suite(self, suite: Suite, registry: Registry) -> ChosenPolicy:
        """Raises InputError."""
        folder = suite.path.parent
        near = [folder, Path(os.path.normpath(folder / ".."))]
        copy = next((place / BUILTIN_FILE for place in near if os.path.isfile(place / BUILTIN_FILE)), None)
        if suite.section.policies:
            return self.named(suite.section.policies, folder, registry, copy)
        beside = _policies_in(folder) or (_policies_in(near[1]) if _holds_only_tests(folder) else [])
        layers = [self._layer(path) for path in sorted(beside, key=lambda path: path.name != BUILTIN_FILE)]
        if not layers or (not _is_builtin(layers[0]) and _is_partial(compile_layers(layers, registry))):
            layers.insert(0, self._builtin(copy))
        return self._chosen(layers, registry)

    def builtin_rules(self) -> set[str]:
        return {rule["name"].value for rule in self._builtin(None).rules}

    def _builtin(self, copy: Path | None) -> Layer:
        return self._layer(copy) if copy else self._layer(builtin_path(), BUILTIN)

    def _layer(self, path: Path, name: str | None = None) -> Layer:
        key = name or os.path.realpath(path)
        if key not in self._layers:
            self._layers[key] = read_layer(read_text(path), name or os.path.normpath(path))
        return self._layers[key]

    def _chosen(self, layers: list[Layer], registry: Registry) -> ChosenPolicy:
        compiled = compile_layers(layers, registry)
        if compiled.errors:
            raise InputError(*compile_layers(layers, registry, self.builtin_rules()).errors)
        origins = {
            rule.name: tuple(one.file for one in layers if any(r["name"].value == rule.name for r in one.rules))
            for rule in compiled.policy.rules
        }
        if len(layers) > 1 and _is_builtin(layers[0]):
            origins = {name: files for name, files in origins.items() if files != (layers[0].file,)}
        return ChosenPolicy(compiled.policy, tuple(layer.file for layer in layers), origins)


def _is_builtin(layer: Layer) -> bool:
    return layer.file == BUILTIN or Path(layer.file).name == BUILTIN_FILE


def _is_partial(alone: Compiled) -> bool:
    return bool(alone.errors) or not alone.policy.rules or any(draft.removed for draft in alone.drafts.values())


def _holds_only_tests(folder: Path) -> bool:
    return folder.resolve().name.lower() in ("test", "tests")


def _policies_in(folder: Path) -> list[Path]:
    """The policy files of a folder. Other YAML files, such as the controller's configuration, are skipped."""
    try:
        paths = [path for path in sorted(folder.iterdir()) if _is_yaml(path) and not path.is_dir()]
    except OSError as error:
        raise InputError(Problem(str(folder), None, f"cannot read it: {str(error.strerror).lower()}")) from None
    others = [path for path in paths if not path.name.lower().endswith(_TESTS)]
    return [path for path in others if path.name == BUILTIN_FILE or _has(path, _POLICY_KEY)]
