"""An error names the user's line, and nothing of Roulade's or of PyTorch's graph."""

import inspect
import io
import logging
import tomllib
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan

import roulade
from roulade.frontend import TORCH_VERSION

X = torch.randn(4, 3)


def mismatches(x):
    y = x * 2
    return y @ y  # Here.


def leaves_pytorch(x):
    return torch.from_numpy(x.numpy())  # Here.


def is_unsupported(x):
    y = x * 2
    return torch.linalg.svd(y)[0]  # Here.


def is_refused_by_a_converter(x):
    y = x[None, None].to(torch.uint8)
    return torch.nn.functional.interpolate(y, (7, 7), mode="bilinear")  # Here.


def mismatches_in_a_branch(x):
    def yes(x):
        return x @ x  # Here.

    return torch.cond(x.sum() > 0, yes, torch.sin, (x,))


def is_unsupported_in_a_loop(x):
    def body(i, x):
        y = torch.special.airy_ai(x)  # Here.
        return i + 1, x * y

    return torch.while_loop(lambda i, x: i < 3, body, (torch.tensor(0), x))


def leaves_pytorch_in_a_scan(x):
    def step(h, row):
        values = h.tolist()  # Here.
        return h + row, h * values[0]

    return scan(step, x[0] * 1, x)


def casts(x):
    with torch.autocast("cpu"):
        return (x @ x.t()).float()  # Here.


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (mismatches, "same reduction dim"),
        (leaves_pytorch, "PyTorch's operators"),
        (is_unsupported, "custom_op"),
        (is_refused_by_a_converter, "(?s)only floats.*another way"),
        (mismatches_in_a_branch, "same reduction dim"),
        (is_unsupported_in_a_loop, "airy_ai"),
        (leaves_pytorch_in_a_scan, "PyTorch's operators"),
        (casts, "torch.autocast"),
    ],
)
def test_an_error_names_the_line_and_prints_nothing(function, said, capfd, caplog):
    lines, first = inspect.getsourcelines(function)
    number, text = next((n, x) for n, x in enumerate(lines, first) if "# Here." in x)
    with pytest.raises(roulade.RouladeError, match=said) as raised:
        roulade.compile(function, (X,))
    message = str(raised.value)
    assert f"{__file__}:{number}: {text.strip()}" in message
    assert str(Path(roulade.__file__).parent) not in message and len(message) < 1000
    assert "torch.ops" not in "".join(traceback.format_exception(raised.value, limit=0))
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_line_that_fixes_a_dynamic_size_is_named():
    def mean(x):
        y = x * 2
        return y.reshape(12).mean()

    with pytest.raises(roulade.ModelError, match=r"(?s)fixes it to 4.*py:\d+: return y.reshape"):
        roulade.compile(mean, (X,), dynamic_shapes=({0: torch.export.Dim("T")},))


def test_layers_without_lines_are_named_by_their_path():
    with pytest.raises(roulade.ModelError, match=rf"(?s)in 1 \(Linear\).*{Path(__file__).name}"):
        roulade.compile(nn.Sequential(nn.Linear(3, 3), nn.Linear(5, 5)), (X,))


def test_the_users_own_exception_is_the_cause():
    def function(x):
        raise KeyError("mine")

    with pytest.raises(roulade.ModelError, match="KeyError") as raised:
        roulade.compile(function, (X,))
    assert isinstance(raised.value.__cause__, KeyError)


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
class TestTorchScript:
    @pytest.mark.parametrize("again", [lambda x: x, reloaded])
    def test_a_scripted_module_is_refused_at_any_depth(self, again):
        scripted = again(torch.jit.script(nn.Linear(3, 3)))
        deep = nn.Sequential(nn.Tanh(), nn.Sequential(scripted))
        for model, name in (scripted, "the model"), (deep, "'1.0'"), (lambda x: scripted(x), ""):
            with pytest.raises(roulade.UnsupportedError, match=f"{name}.* a scripted module"):
                roulade.compile(model, (X,))

    def test_traced_modules_and_scripted_functions_compile(self):
        traced, scripted = torch.jit.trace(nn.Linear(3, 3), X), torch.jit.script(squash)
        for model in traced, scripted, nn.Sequential(traced), lambda x: scripted(traced(x)):
            torch.testing.assert_close(roulade.compile(model, (X,))(X), model(X))


def squash(x):
    return x.tanh() * 2


def test_autocast_around_the_compile_is_refused_unless_it_changes_nothing():
    with torch.autocast("cpu", dtype=torch.float16):
        for layer in nn.Linear(3, 3), nn.GRU(3, 3), nn.GRUCell(3, 3):
            with pytest.raises(roulade.UnsupportedError, match="autocast changes the type"):
                roulade.compile(layer, (X,))
        torch.testing.assert_close(roulade.compile(squash, (X,))(X), squash(X))


@pytest.mark.parametrize(
    ("name", "data"), [("m.ort", b"anything"), ("m.onnx", b"\x14\0\0\0ORTM" + bytes(64))]
)
def test_an_ort_file_is_refused_by_its_name(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(roulade.ModelError, match=r"\.ort format"):
        roulade.compile(tmp_path / name)


def test_another_version_of_torch_warns(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["torch"] == [f"torch=={TORCH_VERSION}"]
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with pytest.warns(roulade.RouladeWarning, match=rf"{TORCH_VERSION}.*2\.9\.1") as warned:
        roulade.compile(squash)
    assert warned[0].filename == __file__
