"""Keeps results as they come, so that a run cut short still counts, and prints tables."""

import json
import traceback
from pathlib import Path

FORMAT = 1
FOLDER = Path(__file__).parent / "results"


def load(path):
    """The saved rows, by name."""
    if not path.exists():
        return {}
    saved = json.loads(path.read_text())
    if saved["format"] != FORMAT:
        raise SystemExit(f"{path} is of format {saved['format']}, not {FORMAT}")
    return saved["rows"]


def save(path, name, row):
    """Adds a row, or replaces the one of that name."""
    text = json.dumps({"format": FORMAT, "rows": load(path) | {name: row}})
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text + "\n")
    partial.replace(path)


def each(function, names):
    """One failure does not cost the rest of a long run. Returns a message if there was any."""
    failed = []
    for name in names:
        try:
            function(name)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    return f"failed: {', '.join(failed)}" if failed else None


def show(title, rows):
    """A table in Markdown. Each row is a dict of its cells, by the column's name."""
    if not rows:
        return
    heads = list(dict.fromkeys(head for row in sorted(rows, key=len, reverse=True) for head in row))
    lines = [heads, ["---"] * len(heads), *([row.get(h, "-") for h in heads] for row in rows)]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def milliseconds(seconds):
    return f"{float(f'{seconds * 1e3:.3g}'):,g}"
