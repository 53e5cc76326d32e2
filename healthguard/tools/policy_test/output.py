"""A result as text for people, and as JUnit XML for CI."""

import re
import textwrap
from collections.abc import Iterator
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from healthguard.model.text import format_exact_duration, one_line, plural
from healthguard.tools.policy_test.results import CaseResult, Failure, PolicyTestResult

_NOT_XML = re.compile("[\ufffe\uffff]")


def _headline(test: CaseResult, failure: Failure) -> str:
    return one_line(
        f"{test.file}:{failure.line}: {test.name}: '{failure.kind}' at {format_exact_duration(failure.at)}", 2000
    )


def _failures(test: CaseResult) -> Iterator[str]:
    for failure in test.failures:
        yield _headline(test, failure)
        parts = {"expected:": failure.expected or ["none"], "actual:": failure.actual or ["none"], "why:": failure.why}
        for title, lines in parts.items():
            yield from (f"  {'' if place else title:<10}{line}" for place, line in enumerate(lines))
        yield ""


def as_text(result: PolicyTestResult) -> Iterator[str]:
    """Leaves out the errors in files, which go to standard error."""
    for file, group in groupby(result.tests, lambda test: test.file):
        tests = list(group)
        failed = [test for test in tests if not test.passed]
        counted = f"{len(failed)} of " * bool(failed) + plural(len(tests), "test")
        yield one_line(f"{'FAIL' if failed else 'ok':<5}{file}: {counted}, on {' + '.join(tests[0].policies)}", 2000)
        for test in failed:
            yield from _failures(test)
    lists = {
        "Rules that no test covers": result.uncovered,
        "Rules with no near miss (quiet)": [one.rule for one in result.coverage if one.fires and not one.quiet],
        "Policy files that no test uses": result.untested_files,
    }
    for title, names in lists.items():
        if names and result.tests:
            text = f"{title}: {', '.join(map(one_line, dict.fromkeys(names)))}"
            yield from textwrap.wrap(text, 116, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
    counts = [f"{result.passed} passed", *[f"{result.failed} failed"] * bool(result.failed)]
    counts += [plural(len(result.errors), "mistake")] * bool(result.errors)
    if result.coverage:
        covered = sum(bool(one.fires) for one in result.coverage)
        counts.append(f"{covered} of {plural(len(result.coverage), 'rule')} covered")
    yield f"{'OK' if result.ok else 'FAILED'}: {', '.join(counts)}"


def as_junit(result: PolicyTestResult) -> bytes:
    """Each error in a file becomes a test case with an error. So does missing coverage, if it fails the run."""
    root, suites = Element("testsuites", name="healthguard policy test"), dict[str, Element]()

    def add(file: str, name: str, line: int | None, seconds: float = 0.0) -> Element:
        file = one_line(file, 2000)
        if file not in suites:
            suites[file] = SubElement(root, "testsuite", name=file)
        case = SubElement(suites[file], "testcase", classname=file, name=one_line(name), file=file, time=str(seconds))
        if line:
            case.set("line", str(line))
        return case

    for test in result.tests:
        case = add(test.file, test.name, test.line, test.seconds)
        if test.failures:
            SubElement(case, "failure", message=_headline(test, test.failures[0])).text = "\n".join(_failures(test))
    for problem in result.errors:
        name = f"mistake on line {problem.line}" if problem.line else "mistake"
        SubElement(add(problem.file, name, problem.line), "error", message=one_line(str(problem), 2000))
    if not (result.ok or result.failed or result.errors):
        message = one_line(f"no test covers {', '.join(result.uncovered + result.untested_files)}", 4000)
        SubElement(add("coverage", "every rule has a test", None), "error", message=message)
    for element in (root, *suites.values()):
        for key, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(key, str(len(list(element.iter(tag)))))
        element.set("time", f"{sum(float(case.attrib['time']) for case in element.iter('testcase')):.3f}")
    indent(root)
    return ('<?xml version="1.0" encoding="utf-8"?>\n' + _NOT_XML.sub("", tostring(root, "unicode")) + "\n").encode()
