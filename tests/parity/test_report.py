import base64
import io
import math
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from gate_cases import judge_of, outputs_for, path_results, spoiled, trading, with_limits
from markdown_it import MarkdownIt
from rich.console import Console

from sparsegate.parity.gate.audit import Audit
from sparsegate.parity.gate.dense_run import broken
from sparsegate.parity.records import (
    CandidateRecord,
    EarlierLook,
    LatencyRecord,
    LayerRecord,
    StressRecord,
    TierRecord,
    TrainingRecord,
)
from sparsegate.parity.report.html import write_html
from sparsegate.parity.report.junit import write_junit
from sparsegate.parity.report.markdown import write_markdown
from sparsegate.parity.report.terminal import show
from sparsegate.parity.rules import LabelSettings
from sparsegate.parity.verdict import PathResult, Verdict, conclude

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


def audited():
    """The day before the gate's rows, and wrong on 1 of the 26 rows of its first five minutes."""
    market, positions = trading(2000)
    market = replace(market, times=market.times - 86_400 * 10**9)
    judgement = Audit(market, np.arange(2000), outputs_for(positions), RULES).judge(spoiled(positions, [5]))
    return PathResult(target="cpu", path="calibration rows", judgement=judgement)


def full_verdict(share):
    paths = path_results({("cpu", "batch 1"): 0.002, ("semi-structured", "batch 4096"): share}, RULES)
    return conclude(
        paths,
        RULES,
        notes=[HOSTILE],
        skipped={"resident": HOSTILE},
        walk_forward=path_results({("cpu", "fold 1 of 1"): 0.01}, with_limits(min_rows=9000)),
        audits=[audited()],
        stress=[StressRecord("cpu", "all features × 50", 512, 0.9712, 0.8125, "pass")],
        tiers=[TierRecord("main", 0.9951, 0.999, 7.25, 42.5), TierRecord("dense", 0.0049, 0.001)],
        earlier=[EarlierLook("2024-05-06T15:00:00Z", "ab" * 32, (0, 10**9), "fail", "another rule")],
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
    assert "fp32 1 35.0 MB 25.0 30.0 4,000 – 1.0× cpu 1 5.0 kB 2.0 3.0 4.0 – 12.5×" in text
    assert "60.0% of 1,000 pruned; 50.0% of the rest are INT8" in text
    assert f"Accuracy {worst.details.dense.accuracy:.2%} {worst.details.candidate.accuracy:.2%}" in text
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
    others = [check for path in (*verdict.audits, *verdict.walk_forward) for check in path.judgement.checks]
    assert int(root.get("tests")) == 1 + len(verdict.skipped) + len(checks) + len(others) + len(verdict.stress)
    assert int(root.get("failures")) == (verdict.status != "pass") + sum(check.status != "pass" for check in checks)
    assert root.find(".//property[@name='loosened']").get("value").startswith("min_kappa")


def written(write):
    def text(verdict, folder):
        write(verdict, folder / "report")
        return (folder / "report").read_text()

    return text


every_format = pytest.mark.parametrize(
    "render",
    [lambda verdict, _: shown(verdict), *map(written, (write_markdown, write_junit, write_html))],
    ids=["terminal", "markdown", "junit", "html"],
)


@every_format
def test_each_format_shows_what_the_pass_covers(render, tmp_path):
    verdict = VERDICTS["pass"]
    text, dense = " ".join(render(verdict, tmp_path).split()), verdict.worst.judgement.details.dense
    first_rows = verdict.worst.judgement.time_of_day
    at_the_open = 1 - (first_rows.wrong[0] + 1) / (first_rows.rows[0] + 26)
    wanted = ["calibration rows", "fold 1 of 1", "all features × 50", "97.12%", "99.51%", "42.5", "another rule"]
    wanted += ["09:30 to 09:35", f"{at_the_open:.2%}", f"{dense.drawdown:.2f}", f"{dense.turnover:,.0f}", "overnight"]
    assert [words for words in wanted if words not in text] == []


@every_format
def test_times_are_shown_in_the_data_s_zone(render, tmp_path):
    market, positions = trading()
    judgement = judge_of(replace(market, zone="Asia/Tokyo"), positions).judge(spoiled(positions, slice(0, 600)))
    text = render(conclude([PathResult(target="cpu", path="batch 1", judgement=judgement)], RULES), tmp_path)
    assert ("18:30:00" in text, "Asia/Tokyo" in text, "UTC" in text, "09:30" in text) == (True, True, False, False)


@every_format
def test_a_verdict_of_version_1_is_shown_whole(render, tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/format_1/mlp/release/releases/0001/parity.json"
    verdict = Verdict.read(stored)
    text, worst = render(verdict, tmp_path), verdict.worst.judgement
    assert verdict.version == 1
    assert all(check.name in text.replace("&#39;", "'") for check in worst.checks)
    assert (f"{worst.agreement:.2%}" in text, "Deflated Sharpe" in text, "Drawdown" in text) == (True, True, False)
