"""A run of tuning as one HTML page, with no scripts and nothing to fetch."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import pairwise

from roulade_runtime.report import duration

from .policy import History, finished
from .progress import HEADS, rows, total_gain, total_latency
from .tuning import Tuning

_STYLE = """
:root { color-scheme: light dark; --ink: #2f6fbd; --faint: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2rem 0 .5rem; font-size: 1.15rem }
section { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .5rem; text-align: right; border-bottom: 1px solid var(--faint) }
th, td { white-space: nowrap }
table + table { margin-top: 1.5rem }
tr > :first-child, tr > :last-child { text-align: left }
.bars tr > :first-child { width: 45% }
.bars tr > :last-child { width: 30%; min-width: 6rem }
.bar { height: .8rem; background: linear-gradient(90deg, var(--ink) var(--to), var(--faint) 0) }
svg { width: 100%; font-size: 13px; fill: currentColor }
svg line { stroke: var(--faint) }
svg polyline { fill: none; stroke: var(--ink); stroke-width: 2.5 }
"""
_WIDTH, _HEIGHT, _LEFT, _EDGE = 960, 280, 90, 30
_TICKS = 4


def page(
    histories: Sequence[History],
    curve: Sequence[tuple[float, float]],
    seconds: Mapping[str, float],
    ending: str,
    tuning: Tuning,
) -> str:
    """`curve` has pairs of elapsed seconds and estimated latency, and `seconds` is by activity."""
    elapsed, trials, ordered = curve[-1][0], sum(h.trials for h in histories), rows(histories)
    summary = (
        f"Estimated latency {duration(total_latency(histories) or None)}, "
        f"{total_gain(histories):.2f} times as fast as the default schedules. "
        f"{trials} trials in {elapsed:.0f} s under the {tuning.policy} policy: {ending}."
    )
    spent = sorted((h for h in histories if h.trials), key=lambda h: -h.seconds)
    budget = ([h.name, str(h.trials), f"{h.seconds:.1f} s", h.seconds / elapsed] for h in spent)
    work = ([name.capitalize(), f"{s:.1f} s", s / elapsed] for name, s in seconds.items())
    limits = (
        [row[0], duration(h.latency), duration(h.floor), f"{share:.0%}", share]
        for h, row in ordered
        if (share := h.efficiency)
    )
    tasks = ([*row, finished(h, tuning.early_stop) or ""] for h, row in ordered)
    sections = {
        "Estimated latency against time": _chart(curve),
        "Where the budget went": _table(("Task", "Trials", "Time", ""), budget)
        + _table(("Activity", "Time", ""), work),
        "Each task against the machine's limit": _table(
            ("Task", "Latency", "At the limit", "Reached", ""), limits
        ),
        "Tasks": _table((*HEADS, "Stopped"), tasks),
    }
    body = "\n".join(f"<h2>{head}</h2><section>{html}</section>" for head, html in sections.items())
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Roulade tuning</title>
<style>{_STYLE}</style>
<h1>Roulade tuning</h1>
<p>{escape(summary)}</p>
{body}
</html>
"""


def _table(heads: Sequence[str], body: Iterable[Sequence[object]]) -> str:
    """A float is drawn as a bar, under an empty head."""

    def cell(content: object) -> str:
        if isinstance(content, float):
            return f'<td><div class="bar" style="--to: {min(content, 1):.1%}"></div></td>'
        return f"<td>{escape(str(content))}</td>"

    head = "".join(f"<th>{text}</th>" for text in heads)
    lines = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in body)
    return f'<table class="{"text" if heads[-1] else "bars"}"><tr>{head}</tr>\n{lines}</table>'


def _chart(curve: Sequence[tuple[float, float]]) -> str:
    """The latency axis starts at zero, so that a small gain looks small."""
    end, top = curve[-1][0], 1.1 * max(latency for _, latency in curve)
    if not top:
        return "<p>Nothing was measured.</p>"

    def x(elapsed: float) -> str:
        return f"{_LEFT + (_WIDTH - _LEFT - _EDGE) * elapsed / end:.1f}"

    def y(latency: float) -> str:
        return f"{_HEIGHT - _EDGE - (_HEIGHT - 1.5 * _EDGE) * latency / top:.1f}"

    marks: list[str] = []
    for k in range(_TICKS + 1):
        elapsed, latency = end * k / _TICKS, top * k / _TICKS
        marks += (
            f'<line x1="{x(0)}" x2="{x(end)}" y1="{y(latency)}" y2="{y(latency)}"/>',
            f'<text x="{_LEFT - 8}" y="{y(latency)}" dy="4" text-anchor="end">'
            f"{duration(latency) if k else 0}</text>",
            f'<text x="{x(elapsed)}" y="{_HEIGHT - 8}" text-anchor="middle">{elapsed:.3g} s</text>',
        )
    steps = (f"{x(a)},{y(held)} {x(b)},{y(held)}" for (a, held), (b, _) in pairwise(curve))
    line = f'<polyline points="{" ".join(steps)} {x(end)},{y(curve[-1][1])}"/>'
    label = 'role="img" aria-label="Estimated latency against time"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {label}>{"".join(marks)}{line}</svg>'
