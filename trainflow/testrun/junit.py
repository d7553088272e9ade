"""Reads the JUnit file of a command that is not pytest, and writes the merged one."""

import re
import xml.etree.ElementTree as ET
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Literal

from trainflow.records import write_atomically
from trainflow.testrun.results import Case, FileOutcome, Result

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def read_cases(path: Path, files: Sequence[str]) -> dict[str, list[Case]]:
    """The cases of each file. Empty if the report is missing or torn, or has a failure that fits no file."""
    try:
        elements = list(ET.parse(path).iter("testcase"))
    except (OSError, ET.ParseError):
        return {}
    cases: dict[str, list[Case]] = {}
    for element in elements:
        case = _read_case(element)
        if file := _owner(element, files):
            cases.setdefault(file, []).append(case)
        elif case.failed:
            return {}
    return cases


def write_merged(path: Path, runs: Mapping[str, Sequence[Result]]) -> None:
    """Write a test suite for each file, from its last run. `runs` holds each file's results, oldest first."""
    root = ET.Element("testsuites", name="trainflow")
    everything = []
    for file, results in runs.items():
        result, cases = results[-1], _cases(results[-1])
        everything += cases
        suite = ET.SubElement(root, "testsuite", _totals(cases), name=_clean(file))
        properties = ET.SubElement(suite, "properties")
        for name, value in ("outcome", result.outcome), ("log", result.log):
            ET.SubElement(properties, "property", name=name, value=_clean(value))
        earlier = [case for before in results[:-1] for case in _cases(before) if case.failed]
        for case in cases:
            *classes, _ = case.name.partition("[")[0].split("::")
            element = ET.SubElement(suite, "testcase", file=_clean(file), time=f"{case.seconds:.3f}")
            element.set("classname", _clean(".".join([_dotted(file), *classes])))
            element.set("name", _clean(case.name.split("::", len(classes))[-1]))
            if case.status != "passed":
                _add_detail(element, case.status, case)
            # Maven Surefire's elements for reruns, which Jenkins reads.
            for failure in earlier:
                if failure.name == case.name:
                    _add_detail(element, ("rerun" if case.failed else "flaky") + failure.status.title(), failure)
    root.attrib.update(_totals(everything))
    ET.indent(root)
    write_atomically(path, ET.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n")


def _read_case(element: ET.Element) -> Case:
    name = element.get("name", "")
    seconds = float(time) if re.fullmatch(r"\d+(\.\d+)?", time := element.get("time", "")) else 0.0
    for status in "error", "failure", "skipped":
        if (child := element.find(status)) is not None:
            return Case(name, status, seconds, child.get("message", ""), child.text or "")
    return Case(name, "passed", seconds)


def _owner(element: ET.Element, files: Sequence[str]) -> str | None:
    if len(files) == 1:
        return files[0]
    if (file := element.get("file")) in files:
        return file
    # The class name is the file's dotted path from some folder, and perhaps a class.
    parts = (element.get("classname") or element.get("name", "")).split(".")
    for length in range(len(parts), 0, -1):
        module = "." + ".".join(parts[:length])
        fits = [file for file in files if (own := f".{_dotted(file)}").endswith(module) or module.endswith(own)]
        if fits:
            return fits[0] if len(fits) == 1 else None
    return None


def _cases(result: Result) -> list[Case]:
    """A file's tests, and one for the file itself where they do not show its outcome."""
    cases, message = list(result.cases), f"{result.outcome}: {result.reason}"
    if result.outcome.ok:
        return cases if cases or result.counted else [Case("(file)", "passed", result.seconds)]
    if result.outcome is FileOutcome.NOT_RUN:
        return [Case("(file)", "skipped", message=message)]
    if not any(case.failed for case in cases):
        status: Literal["failure", "error"] = "failure" if result.outcome is FileOutcome.FAILED else "error"
        cases.append(Case("(file)", status, 0.0 if cases else result.seconds, message, _tail(result.log)))
    return cases


def _tail(log: str) -> str:
    try:
        with Path(log).open("rb") as stream:
            stream.seek(max(0, stream.seek(0, 2) - 8000))
            return stream.read().decode(errors="backslashreplace")
    except OSError:
        return ""


def _totals(cases: Sequence[Case]) -> dict[str, str]:
    statuses = [case.status for case in cases]
    return {
        "tests": str(len(cases)),
        "failures": str(statuses.count("failure")),
        "errors": str(statuses.count("error")),
        "skipped": str(statuses.count("skipped")),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }


def _add_detail(element: ET.Element, tag: str, case: Case) -> None:
    ET.SubElement(element, tag, message=_clean(case.message)).text = _clean(case.detail)


def _dotted(file: str) -> str:
    return ".".join(PurePath(file.lstrip("/")).with_suffix("").parts)


def _clean(text: str) -> str:
    return _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
