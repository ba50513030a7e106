"""Sparse weights, as PyTorch and ONNX store them."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn.utils import prune

import roulade
from roulade import ModelError, Tuning, UnsupportedError
from roulade.frontend.torch.sparse import dense

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda x: x.to_sparse_bsr((4, 2)),
    "bsc": lambda x: x.to_sparse_bsc((4, 2)),
}


def sparsified(*shape, density=0.05):
    return torch.randn(shape) * (torch.rand(shape) < density)


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1]).eval()
    layer.weight = nn.Parameter(weight, False)
    return layer


def agree(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_expands_to_its_elements(layout):
    matrix = sparsified(12, 10, density=0.2)
    for x in matrix, matrix * 0, torch.stack([matrix, matrix.flip(0)]):
        assert np.array_equal(dense(LAYOUTS[layout](x)), x)


def test_all_layouts_are_one_task_on_either_side_of_a_product():
    weight, x = sparsified(48, 64), torch.randn(40, 64)
    weight[3] = 0
    layers = nn.ModuleList(linear(make(weight)) for make in LAYOUTS.values())
    for layer in layers:
        nn.init.zeros_(layer.bias)
    model = nn.Module()
    model.layers, model.forward = layers, lambda x: [layer(x + k) for k, layer in enumerate(layers)]
    compiled = roulade.compile(model.eval(), (x,))
    agree(compiled(x), [(x + k) @ weight.T for k in range(5)])
    assert [t.weight for t in compiled.report.tasks if t.name.startswith("sparse")] == [5]
    csr, columns = weight.to_sparse_csr(), x.T.contiguous()
    left = roulade.compile(lambda y: (torch.sparse.mm(csr, y), csr @ y), (columns,))
    agree(left(columns), (weight @ columns,) * 2)


def test_an_exported_program_may_hold_a_sparse_weight():
    weight, x = sparsified(32, 32), torch.randn(3, 32)
    layer = linear(weight.to_sparse_csr())
    agree(roulade.compile(torch.export.export(layer, (x,)))(x), x @ weight.T + layer.bias)


@pytest.mark.parametrize("rows", [1, 30])
def test_a_weight_of_zeros_leaves_the_bias(rows):
    layer, x = linear(torch.zeros(32, 40).to_sparse_csr()), torch.randn(rows, 40)
    agree(roulade.compile(layer, (x,))(x), layer.bias.expand(rows, 32))


def csr(starts, columns, values=None):
    values = torch.arange(1.0, len(columns) + 1) if values is None else torch.tensor(values)
    return torch.sparse_csr_tensor(starts, columns, values, (2, 3), check_invariants=False)


def test_unsorted_and_repeated_indices_add_up():
    coo = torch.sparse_coo_tensor([[1, 1, 1], [2, 0, 2]], [1.0, 2, 3], (2, 3))
    for weight in csr([0, 0, 3], [2, 0, 2]), coo:
        assert dense(weight).tolist() == [[0, 0, 0], [2, 0, 4]]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: csr([0, 1, 2], [0, 3]), "index 3 is out of range"),
        (lambda: csr([0, 1, 2], [0, -1]), "index -1 is out of range"),
        (lambda: csr([0, 3, 2], [0, 1]), "offsets must rise"),
        (lambda: csr([0, 1, 9], [0, 1]), "offsets must rise"),
        (lambda: torch.sparse_coo_tensor([[7], [0]], [1.0], (2, 3)), "index 7 is out of range"),
    ],
)
def test_invalid_indices_name_the_weight(make, cause):
    with pytest.raises(ModelError, match=f"'weight'.*{cause}"):
        roulade.compile(linear(make()), (torch.randn(4, 3),))


def test_a_huge_shape_is_refused():
    with pytest.raises(UnsupportedError, match="zeros included"):
        dense(torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6)))


def onnx_product(indices, values):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 18]> g (float[5,32] x) => (y) { y = MatMul(x, w) }'
    )
    parts = (
        numpy_helper.from_array(np.float32(values), "w"),
        numpy_helper.from_array(np.int64(indices)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [32, 16]))
    return model


@pytest.mark.parametrize("indices", [[37, 2, 37], [[2, 5], [0, 2], [2, 5]]])
def test_onnx_sparse_initializers(indices):
    weight, x = torch.zeros(32, 16), torch.randn(5, 32)
    weight[2, 5], weight[0, 2] = 4, 2
    with pytest.warns(roulade.RouladeWarning):  # ONNX Runtime keeps the last of a repeated index.
        compiled = roulade.compile(onnx_product(indices, [1, 2, 3]))
    agree(compiled(x), x @ weight)


@pytest.mark.parametrize("indices", [[-1], [512], [[0, 16]], [[1, 2, 3]], [[1]], [1, 2]])
def test_invalid_onnx_indices(indices):
    with pytest.raises(ModelError, match=r"'w'.*invalid"):
        roulade.compile(onnx_product(indices, [1]))


def test_a_pruned_lstm_keeps_its_cell_fused_and_is_tuned_and_exported(tmp_path):
    model, x = nn.LSTM(32, 64).eval(), torch.randn(50, 1, 32)
    for name in "weight_ih_l0", "weight_hh_l0":
        prune.l1_unstructured(model, name, 0.9)
    compiled = roulade.compile(model, (x,), tune=Tuning(trials=4))
    (step,) = (task for task in compiled.report.tasks if task.weight == 50)
    assert step.name.startswith("sparse_matmul") and "sigmoid" in step.name
    assert sum(task.trials for task in compiled.report.tasks) == 4
    compiled.export(tmp_path / "pruned.so")
    with torch.no_grad():
        agree(roulade.load(tmp_path / "pruned.so")(x), model(x))


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples/pruned_lstm.py"))["main"](width=64)
    assert "sparse_matmul" in capsys.readouterr().out
