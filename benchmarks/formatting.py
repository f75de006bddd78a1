"""How the docs show measured figures."""

from pathlib import Path


def rounded(value: float | None) -> str:
    return "" if value is None else f"{float(f'{value:.3g}'):g}"


def save_plot(figure, path: Path) -> None:
    import matplotlib

    # The same results give the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "ferrule", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
