"""Draws the README's table of speed and memory as docs/benchmarks.svg. It needs matplotlib."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent


def row(name: str) -> list[str]:
    lines = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    line = next(line for line in lines if line.startswith(f"| {name}"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def main() -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    titles = {"Speed": "Speed (longer is better)", "Memory": "Peak memory (shorter is better)"}
    for axes, (name, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        cells = row(name)
        bars = axes.barh(row("Beside TRL"), [float(cell[:-1]) for cell in cells])
        axes.bar_label(bars, cells, padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=title, xlabel="TRL at its best is 1")
        axes.margins(x=0.18)
    axes.invert_yaxis()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "benchmarks"}):
        figure.savefig(ROOT / "docs/benchmarks.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
