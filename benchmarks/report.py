"""Turn a benchmark's results.json into results.md and results.svg beside it."""

import argparse
import math
import statistics
from html import escape
from pathlib import Path

import msgspec
from measuring import BASELINE, NATIVE, OURS, OURS_SECCOMP, Results, Row, spread

# Told apart with any kind of colour vision.
_COLOURS = {
    "bubblewrap": "#999999",
    "sandbox-runtime": "#e69f00",
    "sandlock": "#009e73",
    "nono": "#0072b2",
    "gvisor": "#56b4e9",
    BASELINE: "#000000",
    OURS_SECCOMP: "#cc79a7",
    OURS: "#d55e00",
}
_LEFT, _PLOT, _RIGHT, _TOP, _LINE = 150, 480, 70, 40, 15
_TICKS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)


def write(results: Results, directory: Path) -> None:
    (directory / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
    (directory / "results.md").write_text(markdown(results))
    (directory / "results.svg").write_text(chart(results))


def markdown(results: Results) -> str:
    tools = [name for name in results.versions if name != NATIVE]
    rows = results.rows.values()
    times = [
        [row.title, f"{statistics.median(row.seconds[NATIVE]):.3f} s", *(_cell(row, tool) for tool in tools)]
        for row in _compared(results)
    ]
    checks = [
        [row.title, check.target, check.figure, "met" if check.met else "**missed**"]
        for row in rows
        for check in row.checks
    ]
    notes = [f"- {tool} could not run here: {why}" for tool, why in results.unavailable.items()]
    notes += [f"- {row.title}, {tool}: {why}" for row in rows for tool, why in row.failures.items()]
    parts = [
        _table(["work", NATIVE, *tools], times),
        _table(["work", "target", "measured", ""], checks),
        "\n".join(notes),
        f"{results.machine}; " + ", ".join(f"{tool}: {version}" for tool, version in results.versions.items()) + ".",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def chart(results: Results) -> str:
    """A dot for each median ratio and a line for its range, on a logarithmic axis."""
    rows = [
        (row.title, {tool: row.ratios(tool) for tool in _COLOURS if tool in row.seconds}) for row in _compared(results)
    ]
    ratios = [ratio for _, by_tool in rows for each in by_tool.values() for ratio in each]
    least, most = min([1, *ratios]), max([2, *ratios])

    def x(ratio: float) -> str:
        return f"{_LEFT + _PLOT * math.log(ratio / least) / math.log(most / least):.1f}"

    marks, y = [], _TOP
    for title, by_tool in rows:
        y += _LINE + 8
        marks.append(f'<text x="8" y="{y}" dy="4" font-weight="bold">{escape(title.replace("`", ""))}</text>')
        for tool, each in by_tool.items():
            y, median, colour = y + _LINE, statistics.median(each), _COLOURS[tool]
            marks += [
                f'<text x="24" y="{y}" dy="4">{tool}</text>',
                f'<path d="M{x(min(each))} {y}H{x(max(each))}" stroke="{colour}" stroke-width="2"/>',
                f'<circle cx="{x(median)}" cy="{y}" r="4" fill="{colour}"/>',
                f'<text x="{x(max(each))}" y="{y}" dx="8" dy="4">{median:.{2 if median < 10 else 0}f}</text>',
            ]
    axis = [
        f'<path d="M{x(tick)} {_TOP + 6}V{y + 8}" stroke="#ddd"/>'
        f'<text x="{x(tick)}" y="{_TOP}" text-anchor="middle">{tick}</text>'
        for tick in _TICKS
        if tick <= most
    ]
    size = f'width="{_LEFT + _PLOT + _RIGHT}" height="{y + _LINE}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
            f'<rect {size} fill="white"/>',
            f'<text x="{_LEFT}" y="18">times the native time: median and range (lower is better)</text>',
            *axis,
            *marks,
            "</svg>\n",
        ]
    )


def _compared(results: Results) -> list[Row]:
    return [row for row in results.rows.values() if NATIVE in row.seconds]


def _cell(row: Row, tool: str) -> str:
    return spread(row.ratios(tool)) if tool in row.seconds else "failed"


def _table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows] if rows else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    path = parser.parse_args().results
    write(msgspec.json.decode(path.read_bytes(), type=Results), path.parent)
