"""Shows figures as a table, for the terminal and for the docs."""

import os
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from measure import Figure, Samples, p99
from process import Failure

# Figures under the name and version of the engine that they were taken on.
Results = Mapping[str, Sequence[Figure]]

HEADINGS = ["Measure", "Berth", "p99", "Baseline", "Median", "p99", "Ratio", "Target", "Result"]
TEXT_COLUMNS = {0, 3, 8}
BEGIN, END = "<!-- figures -->", "<!-- /figures -->"


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _cells(figure: Figure) -> list[str]:
    def spread(samples: Samples) -> list[str]:
        if not samples:
            return ["", ""]
        median, worst = (f"{number(it(samples))} {figure.unit}" for it in (statistics.median, p99))
        # The high end of a rate is its best, and so says nothing of the tail.
        return [median, worst if len(samples) > 1 and figure.unit != "/s" else ""]

    ratio, target = {
        "speed-up": ("{}× as fast", "≥ {:g}×"),
        "growth": ("{}× as long", "≤ {:g}×"),
        "amount": ("", "≤ {:g} " + figure.unit),
    }[figure.kind]
    return [
        figure.measure,
        *spread(figure.ours),
        figure.baseline,
        *spread(figure.theirs),
        ratio.format(number(figure.score)),
        "" if figure.target is None else target.format(figure.target),
        {True: "met", False: "missed", None: ""}[figure.met],
    ]


def table(title: str, figures: Sequence[Figure]) -> str:
    """Markdown, aligned so that it also reads as plain text."""
    rows = [HEADINGS, *map(_cells, figures)]
    columns = []
    for index, cells in enumerate(zip(*rows)):
        width = max(map(len, cells))
        pad, rule = (str.ljust, "-") if index in TEXT_COLUMNS else (str.rjust, ":")
        heading, *body = (pad(cell, width) for cell in cells)
        columns.append([heading, rule.rjust(width, "-"), *body])
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in zip(*columns))


def _machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cores = len(os.sched_getaffinity(0))
    return f"{model[1] if model else platform.machine()}, {cores} cores, Linux {platform.release()}"


def around_figures(page: Path) -> tuple[str, str]:
    """The page's text before and after its figures."""
    before, _, rest = (page.read_text() if page.exists() else "").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise Failure(f"{page} must hold {BEGIN} and then {END}")
    return before, after


def rewrite(page: Path, results: Results) -> None:
    before, after = around_figures(page)
    tables = "\n".join(table(title, figures) for title, figures in results.items())
    page.write_text(f"{before}{BEGIN}\n\nMeasured on {_machine()}.\n\n{tables}\n{END}{after}")
