"""The `roulade` command."""

import json
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser

from roulade import Method, compile
from roulade.cli import main

RECURRENT = """net (float[T, 1, 40] x) => (float[T, 1, 1, 16] file) {
    y = GRU <hidden_size = 16> (x, w, r)
    file = Softmax(y)
}"""


def save(path, text, seed=0, **shapes):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20, "my" : 1]> {text}')
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        weight = random.normal(0, 0.3, shape).astype("float32")
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    onnx.save(model, path)
    return model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("model.onnx", RECURRENT, w=(1, 48, 40), r=(1, 48, 16))
    np.savez("in.npz", x=np.ones((7, 1, 40), "float32"))


@pytest.fixture
def roulade(capsys):
    """Runs a command line. Gives its JSON if it asks for that, and otherwise all that it says."""

    def run(line, code=0):
        got = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert got == code and "Traceback" not in err, err + out
        return json.loads(out) if "--json" in line else out + err

    return run


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "roulade", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "verify" in done.stdout
    assert not re.search(r"\| +(torch|tvm|onnx)$", done.stderr, re.M)


def test_from_a_model_to_results(roulade):
    built = roulade("compile model.onnx -o model.so --size T=31 --json")
    assert built["bytes"] == Path("model.so").stat().st_size and Path("model.h").exists()
    assert max(task["weight"] for task in built["tasks"]) == 31
    assert "float32[7, 1, 1, 16]" in roulade("run model.so --inputs in.npz -o out.npz")
    np.testing.assert_allclose(np.load("out.npz")["file"].sum(-1), 1, rtol=1e-5)
    assert roulade("verify model.onnx model.so --inputs in.npz --json")["ok"]
    timed = roulade("bench model.so --runs 3 --seconds 0 --json")
    assert timed["runs"] == 3 and timed["inputs"][0]["shape"] == [31, 1, 40]
    assert 0 < timed["min"] <= timed["median"] <= timed["max"]
    kernels = roulade("profile model.so --size T=9 --json")["kernels"]
    assert max(kernel["calls"] for kernel in kernels) == 9
    assert roulade("inspect model.so --json")["inputs"][0]["shape"] == ["T", 1, 40]

    save("other.onnx", RECURRENT, seed=1, w=(1, 48, 40), r=(1, 48, 16))
    assert "differ" in roulade("verify other.onnx model.so", code=1)
    assert roulade("cache --json")["builds"]["files"] == 1
    assert "removed" in roulade("cache clear")
    assert roulade("cache --json")["builds"]["files"] == 0

    np.savez("double.npz", x=np.ones((7, 1, 40)))
    assert "float32, got float64" in roulade("run model.so --inputs double.npz", code=2)
    assert "['x']" in roulade("run model.so", code=2)
    assert "already a library" in roulade("bench model.so --weights int8", code=2)
    assert "['T']" in roulade("bench model.so --size t=3", code=2)


def test_inspect_suggests_the_state_that_compile_keeps(roulade):
    text = "n (float[1, 4] x, float[1, 4] h0) => (float[1, 4] y, float[1, 4] hn) {%s}"
    save("cell.onnx", text % "hn = Add(x, h0) y = Relu(hn)")
    assert roulade("inspect cell.onnx --json")["suggested_state"] == {"h0": "hn"}
    flags = roulade("inspect cell.onnx").splitlines()[-1]
    assert "suggested_state" not in roulade(f"inspect cell.onnx {flags} --json")
    roulade(f"compile cell.onnx -o cell.so {flags}")
    found = roulade("inspect cell.so --json")
    assert [[x["name"] for x in found[k]] for k in ("inputs", "state")] == [["x"], ["h0"]]
    assert roulade("verify cell.onnx cell.so --json")["ok"]
    assert "--state names ['h']" in roulade("inspect cell.onnx --state h=hn", code=2)


def test_a_method_of_a_library(roulade):
    compile(None, methods={"listen": Method(model="model.onnx")}).export("net.so")
    assert roulade("inspect net.so --json")["methods"] == ["listen"]
    assert "one of ['listen']" in roulade("run net.so --inputs in.npz", code=2)
    assert "no method 'speak'" in roulade("bench net.so --method speak", code=2)
    assert roulade("verify model.onnx net.so --method listen --json")["ok"]
    assert roulade("profile net.so --method listen --runs 1 --json")["kernels"]


def test_a_pt2_file_with_nested_arguments(roulade):
    class Model(torch.nn.Module):
        def forward(self, pair, scale, *, bias):
            return {"sum": pair[0] * scale + bias, "none": None, "top": pair[1].argmax()}

    args = (torch.ones(3), torch.ones(4)), 2.0
    torch.export.save(torch.export.export(Model(), args, {"bias": torch.ones(3)}), "model.pt2")
    checked = roulade("verify model.pt2 --json")
    assert [(x["name"], x["ok"]) for x in checked["outputs"]] == [("sum", True), ("top", True)]
    assert roulade("profile model.pt2 --runs 1 --json")["kernels"]
    assert "--shape does not apply" in roulade("inspect model.pt2 --shape x=1", code=2)


def test_inspect_builds_nothing(roulade):
    found = roulade("inspect model.onnx --shape 'x=[12, 1, ?]' --json")
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": [12, 1, 40]}]
    assert [loop["trips"] for loop in found["loops"]] == [12] and found["unsupported"] == []
    assert roulade("cache --json")["builds"]["files"] == 0


def test_inspect_lists_every_unsupported_operator(roulade):
    save("odd.onnx", "g (float[N] x) => (float[N] z) { y = my.Foo(x) z = my.Bar(y) }")
    found = roulade("inspect odd.onnx --json", code=4)
    assert [x["operator"] for x in found["unsupported"]] == ["my::Foo", "my::Bar"]
    assert re.search(r"(?s)float32\[N\].*Bar.*Foo", roulade("inspect odd.onnx", code=4))


def test_an_input_that_is_a_shape(roulade):
    save("shaped.onnx", "g (float[6] x, int64[2] to) => (float[] y) { y = Reshape(x, to) }")
    assert "--constant" in roulade("compile shaped.onnx -o a.so", code=2)
    assert re.search(r"(?s)int64\[2\].*--constant", roulade("inspect shaped.onnx"))
    checked = roulade("verify shaped.onnx --constant to=[2,3] --json")
    assert checked["outputs"][0]["shape"] == [2, 3]
    np.savez("unnamed.npz", np.ones(6, "float32"), np.array([3, 2]))
    assert "float32[3, 2]" in roulade("run shaped.onnx --inputs unnamed.npz")


def test_the_page_has_every_kernel_and_keeps_names_as_text(roulade):
    model, name = onnx.load("model.onnx"), "<script>\x1b[2J&"
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = name
    onnx.save(model, "model.onnx")
    assert "\x1b" not in roulade("inspect model.onnx")
    found, tags = roulade("inspect model.onnx --html --json"), []

    class Tags(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append({"tag": tag, **dict(attributes)})

    Tags().feed(Path("model.html").read_text())
    colours = [tag["style"] for tag in tags if tag.get("class") == "kernel"]
    assert (len(colours), len(set(colours))) == (len(found["kernels"]), len(found["tasks"]))
    assert sum(tag.get("class") == "loop" for tag in tags) == 1
    assert not any(tag["tag"] in ("script", "link") or "src" in tag for tag in tags)


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("compiel model.onnx", 2, "invalid choice"),
        ("compile model.onnx", 2, "-o"),
        ("compile model.onnx -o model.onnx", 2, "will not write"),
        ("compile model.onnx -o no/a.so --tune 600", 2, "no folder 'no'"),
        ("compile model.onnx -o a.so --tune nan", 2, "a number from 0 up"),
        ("compile model.onnx -o a.so --shape x=1,2.5", 2, "1,T,40"),
        ("compile model.onnx -o a.so --shape y=1", 2, "--shape names ['y']"),
        ("compile model.onnx -o a.so --size T", 2, "NAME=VALUE"),
        ("compile model.onnx -o a.so --target {kind", 2, "not JSON"),
        ("compile model.onnx -o a.so --target tpu", 2, "tpu"),
        ("compile model.onnx -o a.so --inputs model.onnx", 2, "numpy.savez"),
        ("compile absent.onnx -o a.so", 3, "absent.onnx"),
        ("inspect in.npz", 3, "in.npz"),
        ("verify in.npz in.npz", 2, ".onnx or .pt2"),
        ("verify in.npz", 3, "zip archive"),
    ],
)
def test_a_mistake_gets_a_message(roulade, line, code, said):
    assert said in roulade(f"{line} --json", code)["error"]["message"]
    assert sorted(path.name for path in Path().iterdir()) == ["in.npz", "model.onnx"]


def test_compile_tunes_and_logs(roulade):
    report = roulade("compile model.onnx -o model.so --trials 0 --log-dir logs --json")
    assert all(task["latency"] for task in report["tasks"])
    assert "EstimatedLatency" in Path("logs/total_latency.tsv").read_text()


def test_the_manuals_commands_run(roulade):
    page = (Path(__file__).parents[1] / "docs/command-line.md").read_text()
    lines = re.findall(r"^roulade (.*)", page, re.M)
    assert len(lines) > 6
    for line in lines:
        roulade(line.replace("--tune 60", "--trials 0").replace("--seconds 5", "--seconds 0"))
