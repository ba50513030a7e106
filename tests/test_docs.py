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


def test_every_link_leads_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text(), flags=re.DOTALL)
        for link in re.findall(r"\]\(([^):]+)\)", prose):
            name, _, anchor = link.partition("#")
            file = page.parent / name if name else page
            assert file.exists(), f"{page.name}: {link}"
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
            assert anchor in anchors, f"{page.name}: {link}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_list_of_operators_is_current():
    page = runpy.run_path(str(ROOT / "docs/operators.py"))["page"]()
    assert (ROOT / "docs/operators.md").read_text() == page + "\n", "run `make docs`"


def test_the_demo_runs(capsys):
    runpy.run_path(str(ROOT / "examples/demo.py"))["main"](seconds=3)
    assert "ran 1,234 frames" in capsys.readouterr().out
