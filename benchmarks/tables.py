"""`python -m benchmarks.tables`: rewrite the tables and plots of docs/performance.md and the README from results."""

import argparse
import importlib.util
import json
import re
import statistics
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
PLOT, HEADLINE_PLOT = "performance.svg", "headline.svg"
# The README's rows: what it calls each, with its suite and case.
HEADLINES = {
    "Launching a tuned kernel": ("launch", "4 arguments, tuned, lambda grid"),
    "Tuning a matmul's 144 configs from cold": ("tuning", "matmul M=4096, cold, racing"),
    "Tuning it for a new shape": ("tuning", "matmul M=256, new shape, racing"),
    "FLA's delta rule, first forward and backward": ("tuning", "FLA chunk_delta_rule, first forward and backward"),
    "Adding a transposed bf16 matrix, 8192 x 8192": ("pointwise", "bf16 [8192, 8192] + transposed"),
    "An fp32 cumsum down its columns": ("reductions", "fp32 cumsum [8192, 8192], dim 0"),
    "Head norm and RoPE in plain PyTorch, forward and backward": ("fusion", "norm_and_rope, 16384 x 128"),
    "A training step of 8 Qwen3 layers": ("training", "Qwen3, 8 layers of 2048, 4 x 2048 tokens, step"),
    "Sampling 16 tokens with top-k and top-p": ("serving", "sample from logits, top-k 50, top-p 0.9 [16, 128256]"),
    "Paged decode, 64 requests of skewed lengths": ("attention", "decode skewed: 32768, 16384 and 62 under 1500"),
    "Paged causal prefill, 4 x 4096 tokens": ("attention", "prefill 4 x 4096"),
    "A bf16 product, 4096 cubed": ("matmul", "bf16, output [4096, 4096], M = 4096"),
    "16 rows times Llama-8B's down projection in NVFP4": ("matmul", "NVFP4 weights, down [4096, 14336], M = 16"),
}
PEER_TITLES = {
    "compile": "torch.compile",
    "eager": "PyTorch",
    "fa2": "FlashInfer",
    "flaggems": "FlagGems",
    "flashinfer": "FlashInfer",
    "liger": "Liger",
    "sdpa": "PyTorch, unpaged",
    "triton": "Triton",
}


def _figure(value: float | None) -> str:
    return "" if value is None else f"{float(f'{value:.3g}'):g}"


def _peer_names(rows: list[dict]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["peers"]))


def _cells(row: dict, peers: list[str]) -> dict[str, str]:
    ours, floor = row["ferrule"], row.get("floor")
    cells = {
        "Case": row["case"] + (f" (at `{row['commit']}`)" if "commit" in row else ""),
        f"ferrule ({row['unit']})": _figure(ours),
        "Floor": _figure(floor),
        "ferrule / floor": f"{ours / floor:.2f}" if floor else "",
        **{name: _figure(row["peers"].get(name)) for name in peers},
        "Best peer / ferrule": "",
    }
    if row["peers"]:
        gain = min(row["peers"].values()) / ours
        cells["Best peer / ferrule"] = f"**{gain:.3f} (a loss)**" if gain < 1 else f"{gain:.2f}"
    return cells


def _table(rows: list[dict]) -> str:
    cells = [_cells(row, _peer_names(rows)) for row in rows]
    columns = [column for column in cells[0] if any(row[column] for row in cells)]
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)], *([row[column] for column in columns] for row in cells)]
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if ratios := [row["ferrule"] / row["floor"] for row in rows if "floor" in row]:
        text += f"\n\nferrule / floor: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}."
    return text


def _section(results: dict) -> str:
    blocks = ["{gpu}, torch {torch}, Triton {triton}, commit `{commit}`.".format(**results)]
    for unit in dict.fromkeys(row["unit"] for row in results["rows"]):
        blocks.append(_table([row for row in results["rows"] if row["unit"] == unit]))
    return "\n\n".join(blocks)


def _save(figure, path: Path) -> None:
    import matplotlib

    # The same results give the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "ferrule", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def _plot(rows: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name in _peer_names(rows):
        places = [place for place, row in enumerate(rows) if name in row["peers"]]
        axes.scatter([rows[place]["peers"][name] / rows[place]["ferrule"] for place in places], places, label=name)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_xlabel("Peer's time / ferrule's time (left of the line is a loss)")
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set_ylim(len(rows), -1)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=4)
    _save(figure, path)


def _headlines(suites: dict[str, dict]) -> list[tuple[str, str, str, str, float]]:
    """Each row's title, ferrule's time, the fastest other library with its time, the GPU, and the ratio."""
    lines = []
    for title, (suite, case) in HEADLINES.items():
        row = next((row for row in suites[suite]["rows"] if row["case"] == case), None)
        if row is None or not row["peers"].keys() & PEER_TITLES.keys():
            raise SystemExit(f"The README shows {case!r} beside a peer, but {suite}.json has no such row.")
        time, peer = min((time, PEER_TITLES[name]) for name, time in row["peers"].items() if name in PEER_TITLES)
        ours, theirs = (f"{_figure(value)} {row['unit']}" for value in (row["ferrule"], time))
        gpu = suites[suite]["gpu"].removeprefix("NVIDIA ")
        lines.append((title, ours, f"{peer}: {theirs}", gpu, time / row["ferrule"]))
    return lines


def _headline_plot(lines: list[tuple[str, str, str, str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    titles, *_, gains = zip(*lines, strict=True)
    figure = Figure(figsize=(8.5, 0.6 + 0.24 * len(lines)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if gain >= 1 else "tab:red" for gain in gains]
    bars = axes.barh(titles, [gain - 1 for gain in gains], left=1, height=0.6, color=colours)
    axes.bar_label(bars, [f"{gain:.2f}x" if gain < 10 else f"{gain:.0f}x" for gain in gains], padding=4)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(0.4, 2.5 * max(gains)), xlabel="The fastest peer's time / ferrule's time")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)


def _refresh_readme(suites: dict[str, dict], readme: Path, plot: Path) -> None:
    lines = _headlines(suites)
    rows = [("", "ferrule", "The fastest peer", "GPU"), ("---",) * 4, *(line[:4] for line in lines)]
    readme.write_text(_fill(readme.read_text(), "headlines", "\n".join(f"| {' | '.join(row)} |" for row in rows)))
    if importlib.util.find_spec("matplotlib"):
        _headline_plot(lines, plot)


def _fill(page: str, name: str, text: str) -> str:
    start, end = f"<!-- {name}: start -->", f"<!-- {name}: end -->"
    page, count = re.subn(f"{start}.*?{end}", lambda _: f"{start}\n{text}\n{end}", page, flags=re.DOTALL)
    if count != 1:
        raise SystemExit(f"The page must have {start} and {end} exactly once.")
    return page


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("--results", type=Path, default=FOLDER / "results", metavar="DIR")
    parser.add_argument("--page", type=Path, default=FOLDER.parent / "docs" / "performance.md")
    options = parser.parse_args()
    suites = {path.stem: json.loads(path.read_text()) for path in sorted(options.results.glob("*.json"))}
    if not suites:
        parser.error(f"there are no results in {options.results}")

    page = options.page.read_text()
    for name, results in suites.items():
        page = _fill(page, name, _section(results))
    # The rows that have only PyTorch beside them, and the many of `serving`, would triple the plot's height.
    rows = [row for name, results in suites.items() if name != "serving" for row in results["rows"]]
    compared = [row for row in rows if row["peers"].keys() - {"eager", "compile"}]
    if compared and importlib.util.find_spec("matplotlib"):
        _plot(compared, options.page.with_name(PLOT))
        page = _fill(page, "plot", f"![Each peer's time over ferrule's, case by case]({PLOT})")
    else:
        print("The plot is left as it is: it needs matplotlib, and results with peers.")
    options.page.write_text(page)
    if (readme := options.page.resolve().parents[1] / "README.md").exists():
        _refresh_readme(suites, readme, options.page.with_name(HEADLINE_PLOT))


if __name__ == "__main__":
    main()
