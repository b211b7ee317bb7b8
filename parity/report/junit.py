"""The verdict as JUnit XML: a suite for each path, audit and fold, and a case for each check or stress test."""

from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from sparsegate.parity.report import coverage, tables
from sparsegate.parity.report.render import as_text, printable
from sparsegate.parity.verdict import PathResult, Verdict


def write_junit(verdict: Verdict, path: Path) -> None:
    """An inconclusive check on the gate rows is a failure, since only a pass releases."""
    root = Element("testsuites", name="sparsegate")
    overall = _add(root, "testsuite", name="verdict")
    properties = _add(overall, "properties")
    for limit in verdict.loosened:
        _add(properties, "property", name="loosened", value=limit)
    _add(properties, "property", name="looks", value=str(verdict.looks))
    case = _add(overall, "testcase", classname="sparsegate", name="verdict")
    if verdict.status != "pass":
        _add(case, "failure", *verdict.reasons, *verdict.advice, type=verdict.status, message=" ".join(verdict.reasons))
    shown = [coverage.tiers(verdict), coverage.time_of_day(verdict), coverage.earlier(verdict)]
    if details := verdict.details:
        shown.append(tables.performance(details))
    lines = [line for table in shown for line in as_text(table).splitlines()]
    _add(case, "system-out", verdict.edge, *tables.notes(verdict), *lines)
    for target, reason in verdict.skipped.items():
        _add(_add(overall, "testcase", classname="sparsegate", name=target), "skipped", message=reason)
    for result in verdict.paths:
        _add_checks(root, result, inconclusive="failure")
    for result in (*verdict.audits, *verdict.walk_forward):
        _add_checks(root, result, inconclusive="skipped")
    if verdict.stress:
        _add_stress(_add(root, "testsuite", name="stress"), verdict)
    for parent in (root, *root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            parent.set(count, str(len(parent.findall(f".//{tag}"))))
    indent(root)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _add_checks(root: Element, result: PathResult, inconclusive: str) -> None:
    suite = _add(root, "testsuite", name=result.name)
    for check in result.judgement.checks:
        case = _add(suite, "testcase", classname=f"sparsegate.{result.target}.{result.path}", name=check.name)
        if check.status != "pass":
            outcome = "failure" if check.status == "fail" else inconclusive
            _add(case, outcome, check.shortfall, type=check.status, message=check.shortfall)
        bounds = f" ({check.text(check.low)} to {check.text(check.high)})" if check.bounded else ""
        _add(case, "system-out", f"{check.text(check.estimate)}{bounds}, limit {check.limit_text}")


def _add_stress(suite: Element, verdict: Verdict) -> None:
    for record in verdict.stress:
        case = _add(suite, "testcase", classname=f"sparsegate.{record.target}.stress", name=record.name)
        if record.status == "fail":
            _add(case, "failure", record.reason, type=record.status, message=record.reason)
        _add(
            case, "system-out", f"{record.agreement:.2%} of {record.rows:,} rows, {record.handed_over:.2%} handed over"
        )


def _add(parent: Element, tag: str, *lines: str, **attributes: str) -> Element:
    element = SubElement(parent, tag, {key: printable(value) for key, value in attributes.items()})
    element.text = "\n".join(printable(line) for line in lines if line)
    return element
