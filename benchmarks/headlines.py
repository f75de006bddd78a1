"""The README's table and picture: a few rows for each way in, beside the tools that its users know."""

import math
from pathlib import Path
from typing import NamedTuple

from benchmarks.formatting import rounded, save_plot

_TRAINING = "Qwen3, 8 layers of 2048, 4 x 2048 tokens"
# By way in: what the README calls each row, with its suite and case.
ROWS = {
    "Triton kernels": {
        "Tuning a matmul's 144 configs from cold": ("tuning", "matmul M=4096, cold, racing"),
        "FLA's delta rule, first forward and backward": ("tuning", "FLA chunk_delta_rule, first forward and backward"),
        "Launching a tuned kernel": ("launch", "4 arguments, tuned, lambda grid"),
    },
    "Fine-tuning": {
        "A training step of 8 Qwen3 layers": ("training", f"{_TRAINING}, step"),
        "Its peak memory": ("training", f"{_TRAINING}, peak memory"),
        "Its first step, with nothing cached": ("training", f"{_TRAINING}, first step"),
    },
    "Generating": {
        "A token of Qwen3-8B": ("generation", "Qwen3-8B, batch of 1, a token"),
        "A token of Qwen3-0.6B": ("generation", "Qwen3-0.6B, batch of 1, a token"),
        "Paged decode, 64 x 4096 tokens": ("attention", "decode 64 x 4096"),
        "Paged prefill, 4 x 4096 tokens": ("attention", "prefill 4 x 4096"),
    },
}
# In these rows, eager is a plain transformers model.
PEERS = {
    "triton": "Triton's autotuner",
    "eager": "transformers",
    "compile": "torch.compile",
    "liger": "Liger",
    "flashinfer": "FlashInfer",
}
_LARGER_UNITS = {"us": (1000, "ms"), "MiB": (1024, "GiB")}


class Headline(NamedTuple):
    way: str
    title: str
    unit: str
    ferrule: float
    peers: dict[str, float]


def _headlines(suites: dict[str, dict]) -> list[Headline]:
    found = []
    for way, rows in ROWS.items():
        for title, (suite, case) in rows.items():
            row = next((row for row in suites[suite]["rows"] if row["case"] == case), None)
            if row is None or not row["peers"].keys() & PEERS.keys():
                raise SystemExit(f"The README shows {case!r} beside a peer, but {suite}.json has no such row.")
            peers = {shown: row["peers"][name] for name, shown in PEERS.items() if name in row["peers"]}
            found.append(Headline(way, title, row["unit"], row["ferrule"], peers))
    return found


def table(suites: dict[str, dict]) -> str:
    lines = [("", "ferrule", *PEERS.values()), ("---", *["---:"] * (1 + len(PEERS)))]
    for _, title, unit, ours, peers in _headlines(suites):
        factor, unit = _LARGER_UNITS[unit] if unit in _LARGER_UNITS and max(peers.values()) >= 1000 else (1, unit)
        values = ours, *map(peers.get, PEERS.values())
        lines.append((title, *(f"{rounded(value / factor)} {unit}" if value else "" for value in values)))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(suites: dict[str, dict], path: Path) -> None:
    """A panel for each way in, with a bar for each peer of each row."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    colours = {name: f"C{at}" for at, name in enumerate(PEERS.values())}
    panels = {way: [each for each in _headlines(suites) if each.way == way] for way in ROWS}
    heights = [sum(len(each.peers) + 0.6 for each in rows) for rows in panels.values()]
    figure = Figure(figsize=(8.5, 1.2 + 0.15 * sum(heights)), layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True, height_ratios=heights)
    for axes, (way, rows), height in zip(all_axes, panels.items(), heights, strict=True):
        top, middles = 0.0, []
        for each in rows:
            gains = [value / each.ferrule for value in each.peers.values()]
            places = [top + at for at in range(len(gains))]
            bars = axes.barh(places, [gain - 1 for gain in gains], left=1, color=list(map(colours.get, each.peers)))
            labels = [f"{gain:.{max(2 - math.floor(math.log10(max(gain, 1))), 0)}f}x" for gain in gains]
            axes.bar_label(bars, labels, padding=3, fontsize=8)
            middles.append(top + (len(gains) - 1) / 2)
            top += len(gains) + 0.6
        axes.axvline(1, color="black", linewidth=1)
        axes.set_yticks(middles, [each.title for each in rows], fontsize=9)
        axes.set(xscale="log", ylim=(height - 0.8, -0.8))
        axes.set_title(way, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)
    axes.set_xlabel("The other tool's figure / ferrule's. Right of the line, ferrule is ahead.", fontsize=9)
    axes.xaxis.set_major_formatter("{x:g}")
    keys = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys), frameon=False, fontsize=9)
    save_plot(figure, path)
