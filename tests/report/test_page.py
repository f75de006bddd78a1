import itertools
import math
import random
import re
import shutil

import pytest

from ferrule.report import html_page, key_details, plots
from ferrule.store.records import History, Problem, Timing, Winner, to_json
from tests.cli.commands import command, succeed
from tests.report.recorded import recorded
from tests.store.results import family, history, problem, random_results, store

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@pytest.fixture(scope="module")
def browser(lacking):
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        lacking("playwright")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        lacking("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET.split(), "--disable-sync"])


@pytest.fixture
def view(browser, tmp_path):
    """A function that opens the report of some results. The page may neither fetch anything nor raise complaints."""
    tab, events, file = browser.new_page(), [], tmp_path / "report.html"
    tab.on("request", lambda request: events.append(request.url))
    tab.on("console", lambda message: events.append(message.text))

    def show(results):
        store(results)
        succeed("report", "-o", file)
        tab.goto(file.as_uri())
        return tab

    yield show
    tab.close()
    assert events == [file.as_uri()]


def rows(table):
    return table.evaluate("table => [...table.tBodies[0].rows].map(row => [...row.cells].map(c => c.textContent))")


@pytest.mark.services
def test_each_recorded_config_is_drawn_where_the_axis_says(view):
    results = recorded()
    wanted = next(key for key in results if key.family.kernel == "matmul" and key.key == '{"M":4096}')
    timed = sorted((t for t in results[wanted].timings.values() if t.status == "timed"), key=lambda t: t.median_us)
    tab = view(results)
    detail = tab.locator(f"#key-{wanted.id}")
    assert not detail.is_visible()
    tab.get_by_role("link", name="M=4096").click()
    assert detail.locator(".winner").inner_text() == "BK=64 BM=128 BN=256 num_stages=3 num_warps=8"
    ticks = detail.locator("text[dy]").evaluate_all("all => all.map(t => [t.textContent, t.getAttribute('y')])")
    (low, y_low), *_, (high, y_high) = [(float(text.replace(",", "")), float(y)) for text, y in ticks]

    def read_off(kind, pattern):
        path = "".join(detail.locator(f"path.{kind}.{style}").get_attribute("d") for style in ("won", "lost"))
        return [low * (high / low) ** ((float(y) - y_low) / (y_high - y_low)) for y in re.findall(pattern, path)]

    assert read_off("median", r" ([\d.]+)v") == pytest.approx([t.median_us for t in timed], rel=0.005)
    assert read_off("spread", r" ([\d.]+)V") == pytest.approx([t.low_us for t in timed], rel=0.005)
    assert read_off("spread", r"V([\d.]+)") == pytest.approx([t.high_us for t in timed], rel=0.005)
    assert detail.locator("figure").bounding_box()["width"] > 800
    assert "num_stages=3 num_warps=8\n197.1 µs (191.2 to " in detail.locator("rect title").first.text_content()
    detail.get_by_text("The timed configs in full").click()
    assert len(detail.locator(".listing pre").inner_text().splitlines()) == 1 + len(timed)
    assert len(detail.locator(".faults pre").inner_text().splitlines()) == 144 - len(timed)


@pytest.mark.services
def test_how_the_winner_changes_and_why_configs_were_dropped(view):
    tab = view(
        {
            problem(1024): history(64, {32: 15.0, 64: 10.0}),
            problem(128): history(32, {32: 2.0, 64: "rejected", 16: "failed", 8: "failed"}),
            problem(4096): history(64, {64: 40.0}),
            problem(8192): history(None, {32: 90.0}),
            Problem.of_crashes(family()): history(None, {256: "fatal", 32: 1.0}),
        }
    )
    assert rows(tab.locator(".shapes")) == [
        ["M=128", "A", "2.000", "32", "wins", "rejected"],
        ["M=1024", "B", "10.00", "64", "1.50\N{MULTIPLICATION SIGN}", "wins"],
        ["M=4096", "B", "40.00", "64", "-", "wins"],
        ["M=8192", "none", "-", "-", "-", "-"],
    ]
    assert tab.locator(".changed").all_inner_texts() == ["64"]
    assert [" ".join(text.split()) for text in tab.locator(".faults li").all_inner_texts()] == [
        "fatal why it is fatal BLOCK=256 num_warps=4",
        "rejected why it is rejected BLOCK=64 num_warps=4",
        "failed why it is failed BLOCK=16 num_warps=4 BLOCK=8 num_warps=4",
    ]


@pytest.mark.services
def test_users_text_stays_text(view):
    text = "\"'></title></pre></svg><blink id=x>&amp;{{7}}"
    named, configs = family(text, text, text, text), [to_json({text: f"{text}{index}"}) for index in range(9)]
    timings = {config: Timing(config, "timed", 2.0, 1.0, 3.0) for config in configs[1:]}
    timings[configs[0]] = Timing(configs[0], "failed", reason=text)
    problems = [Problem(named, config, config, config, config) for config in configs[1:]]
    tab = view({key: History(Winner(key.key, text, text), timings) for key in problems})
    assert tab.locator("blink, script, #x").count() == 0
    for place in (
        "nav a",
        "h2",
        "dd",
        ".shapes a",
        ".name",
        ".winner:is(code)",
        ".reason",
        "rect title",
        ".listing pre",
    ):
        assert text in tab.locator(place).first.text_content()
    assert text in tab.locator(".badge").first.get_attribute("title")


def brightness(colour):
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.05 + sum(weight * c for weight, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.services
def test_it_is_readable_in_light_and_dark_and_on_a_phone(view):
    lengthy = {problem(size, kernel="k" * 200): history(size, {size: 1.0, 0: "fatal"}) for size in range(1, 11)}
    tab = view(recorded() | lengthy | {problem("x" * 300): history()})
    tab.set_viewport_size({"width": 360, "height": 700})
    tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        paper = brightness(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert (paper < 0.1) == (scheme == "dark")
        inks = tab.locator("p, a, dt, code, .status, td").evaluate_all("all => all.map(e => getComputedStyle(e).color)")
        inks += tab.locator("path").evaluate_all("all => all.map(e => getComputedStyle(e).stroke)")
        assert all(max(paper / ink, ink / paper) >= 4.5 for ink in map(brightness, set(inks)))


def test_a_key_with_144_configs_costs_the_browser_little():
    matmul = next(result for key, result in recorded().items() if key.family.kernel == "matmul")
    store({problem(size): matmul for size in range(20)})
    text = succeed("report", "-o", "-")
    assert len(text) < 20 * 40_000 and len(re.findall("<[a-z]", text)) < 20 * 450


def test_past_its_limits_the_page_is_shared_evenly_and_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(html_page, "MAX_KEYS", 7)
    monkeypatch.setattr(key_details, "MAX_CONFIGS", 3)
    store({problem(size): history() for size in range(101)})
    store({Problem.of_crashes(family()): history(None, {8: "fatal"})})
    store(
        {problem(size, kernel="small"): history(9, {block: float(block) for block in range(1, 10)}) for size in (1, 2)}
    )
    done = command("report", "-o", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert re.findall(r'class="name">M=(\d+)', text) == ["0", "25", "50", "75", "100", "1", "2"]
    assert "Wrote 7 keys of 2 kernels" in done.out and "96 are left out" in done.err
    for words in (
        "96 keys left out",
        "Showing 5 of 101 keys",
        "5 configs left out",
        "<title>BLOCK=9",
        "why it is fatal",
    ):
        assert words in text
    assert "left out: a page" not in succeed("report", "-o", "-", "--kernel", "small")


def test_any_results_make_a_page(tmp_path):
    store(results := random_results(random.Random(0), 150))
    succeed("report", "-o", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert all(f'id="key-{key.id}"' in text for key in results if key.subset != "incidents")


def test_an_axis_has_a_few_distinct_ticks_whatever_the_range():
    times = [0.0, 1e-9, 0.5, 1.0, 1.001, 7.0, 11.0, 999.0, 1001.0, math.pi * 1e6, 1e300]
    for low, high in itertools.combinations_with_replacement(times, 2):
        ticks = plots.plot([plots.Point(low, low, high, "won", "")]).ticks
        assert 2 <= len({text for _, text in ticks}) == len(ticks) <= 8
        assert all(0 <= y <= plots.HEIGHT for y, _ in ticks)
