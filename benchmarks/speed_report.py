"""The tables and the chart of speed.py's results."""

from statistics import geometric_mean, median

import results
from results import milliseconds
from workloads import FEED_FORWARD, RECURRENT

PEERS = ["eager", "onnxruntime", "openvino"]
NAMES = {
    "eager": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime, 1 thread": "ONNX Runtime, 1 thread",
    "onnxruntime int8": "ONNX Runtime, int8 weights and activations",
    "openvino": "OpenVINO",
    "torch.compile": "torch.compile",
    "untuned": "Untuned",
    "tuned": "Tuned",
    "float32": "Roulade, float32",
    "float16": "Roulade, float16 weights",
    "int8": "Roulade, int8 weights",
}
BARS = {"eager": "#d9d9d9", "onnxruntime": "#a6a6a6", "openvino": "#6b6b6b"}
BARS |= {"untuned": "#f2b27c", "tuned": "#c8501e"}


def seconds(row, label):
    return median(row["engines"][label]["times"])


def ratio(row, label):
    """The time of the fastest peer in float32, over this engine's."""
    peers = (peer for peer in (*PEERS, "onnxruntime, 1 thread") if peer in row["engines"])
    return min(seconds(row, peer) for peer in peers) / seconds(row, label)


def timing(row, label):
    times = row["engines"][label]["times"]
    return f"{milliseconds(median(times))} ±{(max(times) - min(times)) / 2 / median(times):.0%}"


def ratios(row):
    ours = [label for label in ("untuned", "tuned") if label in row["engines"]]
    found = {f"{NAMES[label]} vs best": ratio(row, label) for label in ours}
    if "eager" in row["engines"]:
        found[f"{NAMES[ours[-1]]} vs PyTorch"] = seconds(row, "eager") / seconds(row, ours[-1])
    return found


def speed(row):
    engines = row["engines"]
    cells = {"Workload": row["name"]} | {NAMES[k]: timing(row, k) for k in NAMES if k in engines}
    if "torch.compile" in engines and not engines["torch.compile"]["error"] <= 1e-4:
        cells["torch.compile"] += f", error {engines['torch.compile']['error']:.0e}"
    cells |= {head: f"{value:.2f}x" for head, value in ratios(row).items()}
    last = "tuned" if "tuned" in engines else "untuned"
    cells["Of the limit"] = f"{row['limit'] / seconds(row, last):.0%}"
    if row.get("estimate"):
        cells["Estimate"] = milliseconds(row["estimate"])
    if "budget" in row:
        cells["Tuning"] = f"{row['tuning']:.0f} of {row['budget']:g} s"
    return [cells]


def weights(row):
    return [
        {"Workload": row["name"], "Engine": NAMES[label], "Time": timing(row, label)}
        | {"vs best float32": f"{ratio(row, label):.2f}x", "Error": f"{engine['error']:.0e}"}
        for label, engine in row["engines"].items()
    ]


def long(row):
    short, longer = (row[label] | row["engines"][label] for label in ("short", "long"))
    cells = {"Workload": row["name"], "Steps": f"{short['steps']:,} and {longer['steps']:,}"}
    cells |= {"Short": timing(row, "short"), "Long": timing(row, "long")}
    cells["Time"] = f"{seconds(row, 'long') / seconds(row, 'short'):.1f}x"
    for what in "memory", "activations":
        cells[f"More {what}"] = f"{(longer[what] - short[what]) / 1e6:.1f} MB"
    return [cells]


def lines(row):
    return {"weights": weights, "long": long}.get(row["kind"], speed)(row)


def means(rows):
    found = [ratios(row) for row in rows]
    heads = [head for head in found[0] if all(head in other for other in found)]
    cells = {head: f"{geometric_mean(x[head] for x in found):.2f}x" for head in heads}
    return {"Workload": "geometric mean"} | cells


def tables(rows):
    print("\nA time is the median of the rounds in milliseconds, with half their range.")
    print("A ratio is the other engine's time over ours. The best is of the float32 peers,")
    print("without torch.compile. The limit is that of the matmuls alone.")
    groups = {"Recurrent": RECURRENT, "Feed-forward": FEED_FORWARD, "Mixed": ["crnn"]}
    for title, names in groups.items():
        own = [row for row in rows if row["kind"] == "speed" and row["name"] in names]
        mean = [means(own)] if own[1:] else []
        results.show(title, [line for row in own for line in lines(row)] + mean)
    titles = {"chunk": "One chunk", "weights": "Smaller weights, untuned"}
    for kind, title in (titles | {"long": "Ten times the length, untuned"}).items():
        results.show(title, [line for row in rows if row["kind"] == kind for line in lines(row)])


def chart(rows, path):
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["kind"] in ("speed", "chunk")]
    if not rows:
        return
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes, width = figure.subplots(), 0.86 / len(BARS)
    for k, (label, colour) in enumerate(BARS.items()):
        places = [at for at, row in enumerate(rows) if label in row["engines"]]
        if not places:
            continue
        name = NAMES[label] if label in PEERS else f"Roulade, {label}"
        settings = label, f"{label}, 1 thread"  # Whichever is faster.
        heights = [
            max(ratio(rows[at], k) for k in settings if k in rows[at]["engines"]) for at in places
        ]
        centres = [at + (k - len(BARS) // 2) * width for at in places]
        bars = axes.bar(centres, heights, width, color=colour, label=name)
        if label == "tuned":
            axes.bar_label(bars, fmt="%.2f", fontsize=9, padding=2)
    axes.axhline(1, color="#333333", linewidth=0.6, zorder=0)
    axes.set_xticks(range(len(rows)), [row["name"] for row in rows], rotation=20, ha="right")
    axes.set_ylabel("Speed, where the fastest peer's is 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.01, y=0.08)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "roulade", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
