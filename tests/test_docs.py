"""The README and every page of docs/: their examples run, and their links and names lead somewhere."""

import ast
import dataclasses
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import ferrule
from ferrule.settings import Settings
from ferrule.tune import buckets, policies

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "reference"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(?P<skipped><!-- not run: .+ -->\n+)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$", re.MULTILINE)
CODE = re.compile(r"`[^`\n]*`|^    .*", re.MULTILINE)


def program_of(text):
    """The Python blocks that run, each on the lines that it has in the page, so that a traceback points there."""
    program = ""
    for block in BLOCK.finditer(text):
        if block["language"] == "python":
            ast.parse(block["code"])
            if not block["skipped"]:
                program += "\n" * (text.count("\n", 0, block.start("code")) - program.count("\n")) + block["code"]
    return program


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_a_marked_block_is_only_compiled():
    page = "```python\na = 1\n```\n<!-- not run: it needs a GPU -->\n```python\nb = 2\n```\n```python\nc = 3\n```\n"
    assert program_of(page) == "\na = 1" + "\n" * 7 + "c = 3\n"
    with pytest.raises(SyntaxError):
        program_of(page.replace("b = 2", "b = = 2"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.stem
)
def test_the_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys, warnings_logged):
    pytest.importorskip("halide")
    text = page.read_text()
    (script := tmp_path / f"{page.stem}.py").write_text(program_of(text))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(policies, "_policies", dict(policies._policies))
    monkeypatch.setattr(buckets, "_strategies", dict(buckets._strategies))
    with ferrule.settings(cpu_backend="auto"):
        runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    shown = "".join(block["code"] for block in BLOCK.finditer(text) if block["language"] == "text")
    assert printed == shown or not shown
    assert warnings_logged() == []


def test_the_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", CODE.sub("", prose_of(page))):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page for page in pages if f"({page.relative_to(ROOT)})" not in readme.read_text()] == []


def test_the_pages_that_the_source_names_exist():
    files = [file for folder in ("src", "benchmarks", "examples") for file in (ROOT / folder).rglob("*.py")]
    named = {path for file in files for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert named and [path for path in named if not (ROOT / path).exists()] == []


def test_the_names_in_the_text_exist():
    names = {name for page in PAGES for name in re.findall(r"`(?:with )?(ferrule(?:\.\w+)+)", prose_of(page))}
    assert "ferrule.compat.backend_requirement" in names
    for name in names:
        pkgutil.resolve_name(name.replace(".", ":", 1))


@pytest.mark.parametrize("module", ["ferrule", *(f"ferrule.{name}" for name in ferrule._MODULES if name != "ops")])
def test_every_public_name_is_described(module):
    """The operators have a list of their own, which tests/ops checks."""
    words = {word for page in PAGES for word in re.findall(r"\w+", page.read_text())}
    assert [name for name in pkgutil.resolve_name(module).__all__ if name.removesuffix("_inplace") not in words] == []


def test_every_setting_has_its_row():
    rows = re.findall(r"^\| `(\w+)` \|", (REFERENCE / "settings.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(field.name for field in dataclasses.fields(Settings))


@pytest.mark.parametrize(
    ("row", "module"),
    [
        ("The tuning database", "store.tables"),
        ("`ferrule results`", "store.exchange"),
        ("`ferrule workload`", "workloads.workload"),
        ("`ferrule bundle`", "bundles.manifest"),
        ("`ferrule profile`", "cli.profile"),
    ],
)
def test_the_formats_have_their_versions(row, module):
    listed = dict(re.findall(r"^\| \[(.*?)\]\S* \| (\d+) \|", (REFERENCE / "formats.md").read_text(), re.MULTILINE))
    assert int(listed[row]) == pkgutil.resolve_name(f"ferrule.{module}:VERSION")
