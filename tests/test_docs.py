"""The manual's code runs, and its generated page is current."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/interface.md",
        "docs/checking.md",
        "docs/state.md",
        "docs/streams.md",
        "docs/loops.md",
        "docs/wavefronts.md",
        "docs/random.md",
        "docs/sparse.md",
        "docs/quantization.md",
        "docs/te.md",
        "docs/custom_ops.md",
        "docs/torch-compile.md",
        "docs/from-tvm.md",
    ],
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks).replace("seconds=60", "trials=2"), {})


def test_the_list_of_operators_is_current():
    page = runpy.run_path(str(ROOT / "docs/operators.py"))["page"]()
    assert (ROOT / "docs/operators.md").read_text() == page + "\n", "run `make docs`"


def test_the_demo_runs(capsys):
    runpy.run_path(str(ROOT / "examples/demo.py"))["main"](seconds=3)
    assert "ran 1,234 frames" in capsys.readouterr().out
