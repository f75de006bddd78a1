"""`python -m benchmarks.tables`: rewrite the tables and plots of docs/performance.md and the README from results."""

import argparse
import importlib.util
import json
import re
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks import headlines
from benchmarks.formatting import rounded, save_plot

FOLDER = Path(__file__).resolve().parent
PLOT, HEADLINE_PLOT = "performance.svg", "headline.svg"
# A summarised row also has a line of its own if it takes more than this many times its peer's time.
LARGE_LOSS = 1.05


class Group(NamedTuple):
    """The rows whose case matches `pattern`, as one line."""

    title: str
    pattern: str
    peer: str | None = None  # or the fastest of each row
    lists_losses: bool = True

    def rows(self, rows: list[dict]) -> list[dict]:
        return [row for row in rows if re.search(self.pattern, row["case"])]

    def gain(self, row: dict) -> float | None:
        times = [time for name, time in row["peers"].items() if self.peer in (None, name)]
        return min(times) / row["ferrule"] if times else None


_FOUR_BITS, _ROWS = "NVFP4|MXFP4|int4", (1, 16, 64, 256, 1024, 4096)
_SIZED = r"^\w+ ({}) \[[\d, ]+\], (dim|all)"
# Rows that are in no group of their suite are shown in full.
GROUPS = {
    "tuning": [Group("The winners' times", "winner")],
    "pointwise": [Group("Device time, bf16", "^bf16"), Group("Device time, fp32", "^fp32")],
    "reductions": [
        Group("sum, mean, var, amax and argmax", _SIZED.format("sum|mean|var|amax|argmax")),
        Group("softmax and log_softmax", _SIZED.format("softmax|log_softmax")),
        Group("rms_norm and layer_norm", _SIZED.format("rms_norm|layer_norm")),
        Group("cumsum", _SIZED.format("cumsum")),
        Group("Norms' backwards", "norm's backward"),
        Group("group_norm, forward and backward", "group_norm"),
        Group("Indexing, with backwards", "embedding|index_|gather|scatter"),
        Group("cat, stack and pad", r"^\w+ (cat|stack|pad) "),
        Group("dropout and random numbers", r"^\w+ (dropout|randn?_like)"),
        Group("topk and sort", r"^\w+ (topk|sort)"),
        Group("cross_entropy, forward and backward", " cross_entropy"),
        Group("linear_cross_entropy, forward and backward", "linear_cross_entropy.*backward"),
        Group("Lists of 300 tensors", "300 (small )?tensors"),
        Group("Host time", "^host time"),
    ],
    "fusion": [
        Group("Host time", "host time", "compile"),
        Group("Host time", "host time", "eager"),
        Group("Forward only, with indexing, dropout or a matmul", ", forward$"),
    ],
    "attention": [Group("Host time", "^host")],
    "serving": [
        Group("Planning", "^plan", "flashinfer"),
        Group("Norms", "^(fused_add_)?rmsnorm", "flashinfer"),
        Group("Gated activations", "^silu", "flashinfer"),
        Group("RoPE, also with head norms and the append", "^(?!host).*RoPE", "flashinfer"),
        Group("Sampling", "^(sample|softmax)", "flashinfer"),
        Group("Host time of these calls", "^host(?!, block)", "flashinfer"),
        Group("Experts of Qwen3-30B-A3B, 1 to 4096 tokens", "^experts.*tokens$", "eager"),
        Group("Routing to experts", "^routing", "eager"),
    ],
    "matmul": [
        Group("bf16, Llama-8B's layers", "^bf16, (qkv|output|gate|down)"),
        Group("bf16, other layers", "^bf16, (Qwen|a shard)"),
        Group("With bias and SiLU", "^bias"),
        Group("With an RMS norm as the prologue", "^RMS"),
        Group("Both gradients", "^both"),
        Group("NVFP4 weights, up to 16 rows", "^NVFP4"),
        Group("MXFP4 weights beside fp16", "^MXFP4"),
        Group("FP8 scaled per row", "^FP8"),
        Group("bf16, 32 experts", "experts"),
        Group("Quantizing", "^quantize"),
        Group("Host time", "^host"),
    ],
    "lowbit": [
        Group(title, pattern, peer, lists_losses=False)
        for formats, kind, peer in ((_FOUR_BITS, "4 bits", "humming"), ("FP8 by row|FP8 by block", "FP8", "eager"))
        for title, pattern in (
            *((f"{name}, {model}", f"^{name}, {model} ") for name in formats.split("|") for model in ("8B", "70B")),
            *((f"{kind}, M = {M}", f"^({formats}), .*M = {M}$") for M in _ROWS),
        )
    ]
    + [Group("4 bits beside bf16, M = 1024 and 4096", f"^({_FOUR_BITS}), .*M = (1024|4096)$", "eager", False)],
    "models": [
        Group("Operators, contiguous", ", contiguous$"),
        Group("Operators, broadcast or transposed", ", (broadcast|transposed)$"),
        Group("Operators, on halves of rows", ", halves$"),
        Group("Operators, host time", ", host time$", lists_losses=False),
    ],
    "cpu": [
        Group("Fused operators", r"^(a \*|bias|scale|sqrt)", "eager"),
        Group("Fused operators", r"^(a \*|bias|scale|sqrt)", "compile"),
        Group("Single elementwise operators", "^(add|mul|gt|exp|tanh|sigmoid|gelu|sin|div|silu),"),
        Group(
            "Reductions, norms and scans", "^(sum|amax|argmax|var|softmax|rms_norm|layer_norm|mean|logsumexp|cumsum)"
        ),
    ],
    "export": [
        Group("From a bundle", "^(?!.*(lazy host|load_bundle))"),
        Group("From a lazy host", "lazy host"),
    ],
}
# The rows that stay in the result files.
LEFT_OUT = {"lowbit": "repacking", "fleet": "100,000 timings"}
# The many rows of these would triple the plot's height, as would those that have only PyTorch beside them.
UNPLOTTED = ("serving", "lowbit")


def _gain(gain: float) -> str:
    return f"**{gain:.3f} (a loss)**" if gain < 1 else f"{gain:.2f}"


def _peer_names(rows: list[dict]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["peers"]))


def _cells(row: dict, peers: list[str]) -> dict[str, str]:
    ours, floor = row["ferrule"], row.get("floor")
    cells = {
        "Case": row["case"],
        f"ferrule ({row['unit']})": rounded(ours),
        "Floor": rounded(floor),
        "ferrule / floor": f"{ours / floor:.2f}" if floor else "",
        **{name: rounded(row["peers"].get(name)) for name in peers},
        "Best peer / ferrule": "",
    }
    if row["peers"]:
        cells["Best peer / ferrule"] = _gain(min(row["peers"].values()) / ours)
    return cells


def _summary(group: Group, rows: list[dict]) -> dict[str, str]:
    floors = [row["ferrule"] / row["floor"] for row in rows if "floor" in row]
    gains = {row["case"]: gain for row in rows if (gain := group.gain(row))}
    worst = min(gains, key=gains.__getitem__, default="")
    names = _peer_names(rows)
    return {
        "Cases": group.title,
        "ferrule / floor (worst)": f"{statistics.geometric_mean(floors):.2f} ({max(floors):.2f})" if floors else "",
        "Peer": group.peer or ("the fastest" if len(names) > 1 else "".join(names)),
        "Peer / ferrule": _gain(statistics.geometric_mean(gains.values())) if gains else "",
        "Losses": f"{sum(gain < 1 for gain in gains.values())} of {len(gains)}" if gains else "",
        "Worst beside the peer": f"{gains[worst]:.3f}: {worst}" if gains else "",
    }


def _table(cells: list[dict[str, str]]) -> str:
    columns = [column for column in cells[0] if any(row[column] for row in cells)]
    rules = ["---" if column in ("Case", "Cases", "Peer", "Worst beside the peer") else "---:" for column in columns]
    lines = [columns, rules, *([row[column] for column in columns] for row in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _is_shown(row: dict, groups: list[Group]) -> bool:
    own = [group for group in groups if group.rows([row])]
    return not own or any(group.lists_losses and (group.gain(row) or 1) < 1 / LARGE_LOSS for group in own)


def _section(name: str, results: dict) -> str:
    rows, groups = results["rows"], GROUPS.get(name, [])
    commits = ", ".join(dict.fromkeys(f"`{row.get('commit', results['commit'])}`" for row in rows))
    blocks = ["{gpu}, torch {torch}, Triton {triton}, at {commits}.".format(**results, commits=commits)]
    if name in LEFT_OUT:
        rows = [row for row in rows if LEFT_OUT[name] not in row["case"]]
    # A run of some parts leaves groups without rows.
    if summaries := [_summary(group, members) for group in groups if (members := group.rows(rows))]:
        blocks.append(_table(summaries))
    shown = [row for row in rows if _is_shown(row, groups)]
    for unit in dict.fromkeys(row["unit"] for row in shown):
        alike = [row for row in shown if row["unit"] == unit]
        blocks.append(_table([_cells(row, _peer_names(alike)) for row in alike]))
    return "\n\n".join(blocks)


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
    save_plot(figure, path)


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
        page = _fill(page, name, _section(name, results))
    rows = [row for name, results in suites.items() if name not in UNPLOTTED for row in results["rows"]]
    compared = [row for row in rows if row["peers"].keys() - {"eager", "compile"}]
    if compared and importlib.util.find_spec("matplotlib"):
        _plot(compared, options.page.with_name(PLOT))
        page = _fill(page, "plot", f"![Each peer's time over ferrule's, case by case]({PLOT})")
    else:
        print("The plot is left as it is: it needs matplotlib, and results with peers.")
    options.page.write_text(page)
    if (readme := options.page.resolve().parents[1] / "README.md").exists():
        readme.write_text(_fill(readme.read_text(), "headlines", headlines.table(suites)))
        if importlib.util.find_spec("matplotlib"):
            headlines.plot(suites, options.page.with_name(HEADLINE_PLOT))


if __name__ == "__main__":
    main()
