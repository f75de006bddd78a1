"""The tables of docs/performance.md and the README say what the result files do."""

import json

import pytest

from benchmarks import headlines, tables

ROOT = tables.FOLDER.parent
SUITES = {path.stem: json.loads(path.read_text()) for path in sorted((tables.FOLDER / "results").glob("*.json"))}


@pytest.mark.parametrize("name", SUITES)
def test_the_page_has_the_current_results(name):
    assert tables._section(name, SUITES[name]) in (ROOT / "docs" / "performance.md").read_text()


def test_the_readme_has_the_current_results():
    assert headlines.table(SUITES) in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("name", tables.GROUPS)
def test_every_group_has_rows(name):
    assert [group.title for group in tables.GROUPS[name] if not group.rows(SUITES[name]["rows"])] == []


def test_a_summary_counts_every_loss_and_shows_the_large_ones(monkeypatch):
    monkeypatch.setitem(tables.GROUPS, "suite", [tables.Group("Sums", "^sum")])
    times = {"sum, won": 0.25, "sum, close": 1.01, "sum, lost": 2.0, "alone": 0.5}
    rows = [{"case": case, "unit": "us", "ferrule": time, "peers": {"eager": 1.0}} for case, time in times.items()]
    rows[0]["commit"] = "old"
    text = tables._section("suite", {"gpu": "A GPU", "torch": "2", "triton": "3", "commit": "new", "rows": rows})
    assert "at `old`, `new`." in text
    assert "| Sums | eager | 1.26 | 2 of 3 | 0.500: sum, lost |" in text
    assert [case for case in times if f"\n| {case} |" in text] == ["sum, lost", "alone"]
