import base64
import io
import math
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from gate_cases import path_results, with_limits
from markdown_it import MarkdownIt
from rich.console import Console

from sparsegate.parity.gate.judge import broken
from sparsegate.parity.records import CandidateRecord, LatencyRecord, LayerRecord, TrainingRecord
from sparsegate.parity.report.html import write_html
from sparsegate.parity.report.junit import write_junit
from sparsegate.parity.report.markdown import write_markdown
from sparsegate.parity.report.terminal import show
from sparsegate.parity.rules import LabelSettings
from sparsegate.parity.verdict import PathResult, conclude

HOSTILE = "<script>x</script>[/red][a](b)|`c`$^$\x1b[2J\x00"
RULES = replace(with_limits(min_kappa=0.85), labels=LabelSettings(threshold=0.01), horizon=5)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def full_verdict(share):
    paths = path_results({("cpu", "batch 1"): 0.002, ("semi-structured", "batch 4096"): share}, RULES)
    return conclude(
        paths,
        RULES,
        notes=[HOSTILE],
        skipped={"resident": HOSTILE},
        walk_forward=paths[:1],
        layers=[
            LayerRecord(HOSTILE, "Linear", (10, 20), 200, 200),
            LayerRecord("hidden", "Linear", (20, 20), 800, 400, 200, "2:4", "int8", 0.03),
        ],
        engine_layers={"cpu": [{"name": HOSTILE, "precision": "int8"}]},
        latency=[LatencyRecord("cpu", 1, 5000, 2, 3, 4), LatencyRecord("fp32", 1, 35 * 10**6, 25, 30, 4000, True)],
        candidates=[
            CandidateRecord(HOSTILE, 0.9, 0.88, 2.0, 100, "fail"),
            CandidateRecord("2:4", 0.97, 0.96, 50.0, 200, "pass", chosen=True),
            CandidateRecord("int8", note="dropped early"),
        ],
        training=[
            TrainingRecord(100, 1.0, 2.0),
            TrainingRecord(200, math.nan, math.inf),
            TrainingRecord(100, 0.5, 1.0),
        ],
        provenance={"title": HOSTILE, "libraries": {"torch": "2.13"}},
    )


VERDICTS = {
    "pass": full_verdict(0.004),
    "fail": full_verdict(0.2),
    "crashed": conclude([PathResult(target="cpu", path="batch 1", judgement=broken(HOSTILE))], RULES),
    "empty": conclude([], RULES),
}
every_verdict = pytest.mark.parametrize("verdict", VERDICTS.values(), ids=VERDICTS)


def shown(verdict):
    console = Console(file=io.StringIO(), width=80)
    show(verdict, console)
    return console.file.getvalue()


@every_verdict
def test_the_terminal_fits_80_columns_and_obeys_no_text(verdict):
    text = shown(verdict)
    assert max(map(len, text.splitlines())) <= 80
    assert verdict.status.upper() in text
    assert "min_kappa = 0.85 (default 0.9)" in text
    assert not set(text) & set("\x1b\x00…")
    assert ("[/red][a](b)" in text) == bool(verdict.paths)


def test_the_terminal_shows_the_worst_path_the_speed_and_the_compression():
    verdict = VERDICTS["fail"]
    text, worst = " ".join(shown(verdict).split()), verdict.paths[1].judgement
    assert f"Decision agreement {worst.agreement:.2%} {worst.agreement_low:.2%} ≥ 95.00% fail a" in text
    assert "a = semi-structured" in text
    assert "fp32 1 35.0 MB 25.0 30.0 4,000 1.0× cpu 1 5.0 kB 2.0 3.0 4.0 12.5×" in text
    assert "60.0% of 1,000 pruned; 50.0% of the rest are INT8" in text
    assert f"{worst.details.candidate.accuracy:.2%} {worst.details.candidate.f1:.3f}" in text
    assert "more than 0.01 in 5 rows" in text


@every_verdict
def test_the_page_is_whole_and_inert(verdict, tmp_path):
    write_html(verdict, tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a", "iframe"}
    assert ("<script>x</script>" in page.text) == bool(verdict.paths)
    assert all(page.text.index(reason[:12]) < page.text.index("Provenance") for reason in verdict.reasons)
    images = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(images) == (8 if verdict.worst else 0)
    for source in images:
        assert (
            ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))[0] is not None
        )
    if verdict.worst:
        assert all(f"{count:,}" in page.text for row in verdict.worst.judgement.details.confusion for count in row)
        assert all(words in page.text for words in ("By period", "Limit needed", "Gradient norm", "libraries.torch"))


@every_verdict
def test_markdown_renders_text_as_text(verdict, tmp_path):
    write_markdown(verdict, tmp_path / "summary.md")
    page = Page(MarkdownIt().enable("table").render((tmp_path / "summary.md").read_text()))
    assert page.text.startswith(f"sparsegate: {verdict.status.upper()} (limits loosened)")
    assert not {tag for tag, _ in page.tags} & {"script", "a", "code", "em"}
    assert ("<script>x</script>[/red][a](b)|`c`" in page.text) == bool(verdict.paths)


@every_verdict
def test_junit_fails_exactly_when_the_gate_refuses(verdict, tmp_path):
    write_junit(verdict, tmp_path / "junit.xml")
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    checks = [check for path in verdict.paths for check in path.judgement.checks]
    assert int(root.get("tests")) == 1 + len(verdict.skipped) + len(checks)
    assert int(root.get("failures")) == (verdict.status != "pass") + sum(check.status != "pass" for check in checks)
    assert root.find(".//property[@name='loosened']").get("value").startswith("min_kappa")
