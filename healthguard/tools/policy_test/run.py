"""Runs the tests under some paths, and counts which rules they cover."""

import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from healthguard.config.settings import Config
from healthguard.core.options import CoreOptions
from healthguard.model.errors import InputError, Problem, did_you_mean
from healthguard.model.signals import Registry, Scope, Signal
from healthguard.model.text import one_line
from healthguard.tools.policy_test.compare import play
from healthguard.tools.policy_test.expectations import check_names
from healthguard.tools.policy_test.files import ChosenPolicy, PolicyChooser, Suite, find, read_suite
from healthguard.tools.policy_test.fixture import Fixture
from healthguard.tools.policy_test.results import CaseResult, PolicyTestResult, RuleCoverage
from healthguard.tools.policy_test.runner import options_for
from healthguard.tools.policy_test.sections import CaseSection
from healthguard.tools.policy_test.series import MAX_STEPS
from healthguard.yamlconf.loader import in_order


def run_tests(
    paths: Sequence[str],
    policies: Sequence[str] = (),
    config: Config | None = None,
    patterns: Sequence[str] = (),
    require_coverage: bool = False,
) -> PolicyTestResult:
    """Errors in files are part of the result. They stop only the tests that they affect."""
    run = _Run(policies, config, patterns)
    tests: list[Path] = []
    beside: list[Path] = []
    try:
        tests, beside = find(paths)
    except InputError as error:
        run.errors += error.problems
    for path in tests:
        try:
            run.add(read_suite(path))
        except InputError as error:
            run.errors += error.problems
    for pattern in () if run.errors else patterns:
        if not any(_picks(pattern, name) for name in run.names):
            message = f"no test's name contains '{one_line(pattern)}'{did_you_mean(pattern, run.names)}"
            run.errors.append(Problem("--run", None, message))
    coverage = list(run.coverage.values())
    uncovered = list(dict.fromkeys(entry.rule for entry in coverage if not entry.fires))
    unused = [] if policies or config or run.errors else [str(path) for path in beside if not run.chooser.used(path)]
    passed = sum(test.passed for test in run.results)
    failed = len(run.results) - passed
    ok = not (failed or run.errors or (require_coverage and (uncovered or unused)))
    return PolicyTestResult(ok, passed, failed, run.results, in_order(run.errors), uncovered, coverage, unused)


def _picks(pattern: str, name: str) -> bool:
    return fnmatchcase(name.lower(), f"*{pattern.lower().replace('[', '[[]')}*")


class _Run:
    def __init__(self, policies: Sequence[str], config: Config | None, patterns: Sequence[str]) -> None:
        self._policies, self._config, self._patterns = policies, config, patterns
        self._base = config.options() if config else CoreOptions()
        self.chooser = PolicyChooser()
        self.errors: list[Problem] = []
        self.results: list[CaseResult] = []
        self.names: list[str] = []
        self.coverage: dict[tuple[str, tuple[str, ...]], RuleCoverage] = {}

    def add(self, suite: Suite) -> None:
        """Raises InputError."""
        chosen = self._choose(suite)
        entries = {
            name: self.coverage.setdefault((name, files), RuleCoverage(name, files))
            for name, files in chosen.origins.items()
        }
        seen = set()
        for number, case in enumerate(suite.section.tests):
            if case.name in seen:
                message = f"two tests are called '{one_line(case.name)}'"
                self.errors.append(Problem(str(suite.path), suite.line(("tests", number)), message))
            seen.add(case.name)
            self.names.append(case.name)
            if self._patterns and not any(_picks(pattern, case.name) for pattern in self._patterns):
                continue
            for name in entries.keys() & {one.rule for expected in case.expect for one in expected.findings or ()}:
                entries[name].fires += 1
            for name in entries.keys() & {name for expected in case.expect for name in expected.quiet or ()}:
                entries[name].quiet += 1
            self._play(suite, number, case, chosen)

    def _choose(self, suite: Suite) -> ChosenPolicy:
        config = self._config
        own = [*(config.file.signals if config else ()), *suite.section.signals]
        signals: dict[tuple[Scope, str], Signal] = {}
        for one in own:
            signals.setdefault((one.scope, one.name), Signal(one.name, one.scope, one.unit, one.help))
        try:
            registry = Registry(signals.values())
        except ValueError as error:
            raise InputError(Problem(str(suite.path), suite.line(("signals",)), str(error))) from None
        if self._policies:
            return self.chooser.named(self._policies, Path(), registry)
        if config:
            return self.chooser.named(config.file.policies, config.folder, registry)
        return self.chooser.for_suite(suite, registry)

    def _play(self, suite: Suite, number: int, case: CaseSection, chosen: ChosenPolicy) -> None:
        began, file, route = time.perf_counter(), str(suite.path), ("tests", number)
        options = options_for(self._base, suite.section.settings, case.settings)
        fixture = Fixture(case, chosen.policy.registry, chosen.policy.messages)
        if fixture.is_complete:
            check_names(fixture, chosen.policy, self.chooser.builtin_rules)
        if fixture.is_complete and fixture.end / options.timing.interval > MAX_STEPS:
            fixture.errors.append(((), f"the test is too long: the limit is {MAX_STEPS:,} times 'interval'"))
        self.errors += [Problem(file, suite.line((*route, *at)), one_line(message)) for at, message in fixture.errors]
        if not fixture.errors:
            failures = play(fixture, chosen.policy, options, lambda place: suite.line((*route, *place)))
            seconds = round(time.perf_counter() - began, 3)
            self.results.append(
                CaseResult(file, suite.line(route), case.name, chosen.files, not failures, failures, seconds)
            )
