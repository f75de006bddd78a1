"""`python -m benchmarks.tables`: rewrite the tables and the plot of docs/performance.md from the results files."""

import argparse
import importlib.util
import json
import re
import statistics
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
PLOT = "performance.svg"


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
    blocks += [f"{subject}: {text}." for subject, text in results.get("notes", {}).items()]
    return "\n\n".join(blocks)


def _plot(rows: list[dict], path: Path) -> None:
    import matplotlib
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
    # The same results give the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "ferrule", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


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
    # The rows that have only eager PyTorch beside them would triple the plot's height.
    compared = [row for results in suites.values() for row in results["rows"] if row["peers"].keys() - {"eager"}]
    if compared and importlib.util.find_spec("matplotlib"):
        _plot(compared, options.page.with_name(PLOT))
        page = _fill(page, "plot", f"![Each peer's time over ferrule's, case by case]({PLOT})")
    else:
        print("The plot is left as it is: it needs matplotlib, and results with peers.")
    options.page.write_text(page)


if __name__ == "__main__":
    main()
