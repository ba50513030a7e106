"""A partitioned program as one HTML page, with no scripts and nothing to fetch."""

import html
from collections import Counter
from collections.abc import Iterable, Sequence

from roulade_runtime.report import Report, duration, printable

from ..ir import Graph, Loop, Node, Program, Value
from ..partition import Alias, Kernel
from .layout import Box, arrange

_STYLE = """
:root { color-scheme: light dark; --faint: #8884; --line: #888 }
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; padding: 0 1rem; max-width: 90rem }
h1 { overflow-wrap: anywhere } h2 { margin: 2rem 0 .5rem; font-size: 1.15rem }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid var(--faint) }
th, td { white-space: nowrap } tr > :nth-child(2), tr > :last-child { text-align: left }
svg { display: block; margin: auto; font: 12px ui-monospace, monospace; fill: currentColor }
svg path { fill: none; stroke: var(--line) } marker path { fill: var(--line) }
.arrow { marker-end: url(#head) } text + text { opacity: .75 }
rect { fill: Canvas; stroke: var(--line) }
.loop > rect { fill: #8881; stroke: currentColor; stroke-width: 2 }
.branch > rect, .body > rect { fill: none; stroke-dasharray: 5 3 }
.loop > text:first-of-type, .branch > text:first-of-type { font-weight: bold }
.kernel, .swatch { --tint: light-dark(oklch(.89 .09 var(--hue)), oklch(.4 .09 var(--hue))) }
.kernel > rect { fill: var(--tint); stroke: oklch(.6 .13 var(--hue)) }
.swatch { background: var(--tint) }
"""
_HEAD = """<marker id="head" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="6" markerHeight="6"
orient="auto"><path d="M0 0L6 3L0 6z"/></marker>"""
_LETTER, _LINE, _PAD, _LONGEST = 7.3, 16, 10, 48


def draw(title: str, program: Program, report: Report) -> str:
    numbers = {task.key: number for number, task in enumerate(report.tasks, 1)}
    state = range(len(program.state))
    inputs = [*program.input_names, *(f"state {k}" for k in state)]
    outputs = [*program.output_names, *(f"next state {k}" for k in state)]
    picture = _Painter(numbers).graph(program.graph, inputs, outputs)
    width, height = picture.width + 4, picture.height + 4
    sizes = "".join(f" {symbol.name} is typically {n}." for symbol, n in program.sizes.items())
    summary = (
        f"{len(report.kernels)} kernels in {len(report.tasks)} tasks, and {len(report.loops)} "
        f"loop(s), for the {report.executor} executor: {report.reason}.{sizes}"
    )
    notes = "".join(f"<p>{_escape(note)}</p>" for note in report.notes)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{_escape(title)}</title>
<style>{_STYLE}</style>
<h1>{_escape(title)}</h1>
<p>{_escape(summary)} Kernels of one task have one number and one colour. Weights are not drawn.
<a href="#tasks">The tasks</a> follow the graph.</p>{notes}
<section><svg width="{width:.0f}" height="{height:.0f}" viewBox="-2 -2 {width:.0f} {height:.0f}">
{_HEAD}
{picture.svg}
</svg></section>
<h2 id="tasks">Tasks</h2><section>{_legend(report)}</section>
</html>
"""


class _Painter:
    def __init__(self, numbers: dict[str, int]) -> None:
        self.numbers = numbers

    def graph(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> Box:
        outer = [x for x in graph.captures() if x.data is None]
        named = [*zip(graph.inputs, inputs, strict=True), *((x, "from outside") for x in outer)]
        makers = {x: _label("port", [name, repr(x)]) for x, name in named}
        boxes = list(makers.values())

        def add(box: Box, read: Iterable[Value]) -> Box:
            box.sources = list(dict.fromkeys(makers[x] for x in read if x in makers))
            boxes.append(box)
            return box

        for node in graph.nodes:
            if isinstance(node.op, Alias):
                if node.inputs[0] in makers:
                    makers[node.output] = makers[node.inputs[0]]
            elif node.outputs or node.inputs:
                makers |= dict.fromkeys(node.outputs, add(self.node(node), node.reads()))
        for x, name in zip(graph.outputs, outputs, strict=True):
            add(_label("port", [name, repr(x)]), [x])
        return arrange(boxes)

    def node(self, node: Node) -> Box:
        op, results = node.op, ", ".join(map(repr, node.outputs))
        if isinstance(op, Kernel):
            number = self.numbers[op.task.key]
            lines = [f"{number}: {op.task.name}", node.origin]
            tip = f"{', '.join(map(repr, node.inputs))} -> {results}"
            return _label("kernel", lines, tip=tip, style=_hue(number))
        if isinstance(op, Loop):
            (body,) = node.bodies
            inputs = _roles(len(body.inputs), op.carried, "carried", "slice")
            outputs = _roles(len(body.outputs), op.carried, "next", "stacked")
            trips = "until a condition fails" if op.conditional else f"{op.trips} trips"
            lines = [f"loop: {trips}" + ", backwards" * op.reverse, node.origin]
            return _label("loop", lines, [self.graph(body, inputs, outputs)])
        names = [f"result {k}" for k in range(len(node.outputs))]
        bodies = [
            _label("body", [side], [self.graph(body, [], names)])
            for side, body in zip(("then", "else"), node.bodies, strict=False)
        ]
        return _label("branch" if bodies else "step", [op.name, node.origin], bodies, results)


def _roles(count: int, carried: int, first: str, rest: str) -> list[str]:
    return [f"{first} {k}" if k < carried else f"{rest} {k - carried}" for k in range(count)]


def _label(
    kind: str, lines: Sequence[str], inner: Sequence[Box] = (), tip: str = "", style: str = ""
) -> Box:
    """A box with lines of text, and under them other boxes side by side."""
    lines = [printable(line) for line in lines if line]
    half = _LONGEST // 2
    shown = [x if len(x) <= _LONGEST else f"{x[:half]}…{x[1 - half :]}" for x in lines]
    inside = sum(box.width + _PAD for box in inner) - _PAD
    width = max(inside, *(len(line) * _LETTER for line in shown), 0) + 2 * _PAD
    top = _LINE * len(shown) + _PAD
    height = top + max((box.height + _PAD for box in inner), default=0)
    parts = [
        f"<title>{html.escape(chr(10).join([*lines, printable(tip)]).strip())}</title>",
        f'<rect width="{width:.0f}" height="{height:.0f}" rx="{18 if kind == "port" else 5}"/>',
        *(
            f'<text x="{_PAD}" y="{_LINE * row + 1}">{html.escape(line)}</text>'
            for row, line in enumerate(shown, 1)
        ),
    ]
    x = (width - inside) / 2
    for box in inner:
        parts.append(f'<g transform="translate({x:.0f} {top})">{box.svg}</g>')
        x += box.width + _PAD
    attributes = f'class="{kind}"' + f' style="{style}"' * bool(style)
    return Box(f"<g {attributes}>{''.join(parts)}</g>", width, height)


def _legend(report: Report) -> str:
    sites = Counter(kernel.task for kernel in report.kernels)
    total = sum(task.weight * task.flops for task in report.tasks) or 1
    heads = "", "Task", "Kernels", "Weight", "Share of FLOPs", "Latency", "Schedule"
    rows = ["".join(f"<th>{head}</th>" for head in heads)]
    for number, t in enumerate(report.tasks, 1):
        share = f"{t.weight * t.flops / total:.1%}"
        cells = t.name, sites[t.key], t.weight, share, duration(t.latency), t.source
        swatch = f'<td class="swatch" style="{_hue(number)}">{number}</td>'
        rows.append(swatch + "".join(f"<td>{_escape(str(cell))}</td>" for cell in cells))
    return "<table>" + "\n".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _hue(number: int) -> str:
    """The golden angle keeps neighbours apart, however many there are."""
    return f"--hue: {number * 137.508 % 360:.0f}"


def _escape(text: str) -> str:
    return html.escape(printable(text))
