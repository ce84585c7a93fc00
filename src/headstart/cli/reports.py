"""Runs a measuring command, and prints or plots its report."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Report = dict[str, Any]


def report_on(
    measure: Callable[[], Report],
    show: Callable[[Report], None],
    as_json: bool,
    draw: Callable[[Report, Path], None] | None = None,
    plot: Path | None = None,
) -> None:
    from headstart.measure.plots import check_can_plot

    if plot:
        check_can_plot(plot)
    report = measure()
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    if draw and plot:
        draw(report, plot)
