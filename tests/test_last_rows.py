"""What ends a step of a language model: one row of its logits, and the largest of those."""

import numpy as np
import pytest
import torch
from torch import nn

import roulade


def test_only_the_row_that_is_read_is_multiplied():
    head = nn.Linear(8, 1000).requires_grad_(False)

    def last(x):
        return (head(x) + x[..., :1]).tanh()[:, -1]

    def both(x):
        y = head(x)
        return y[:, -1] + y.sum(1)

    for model, rows in (last, 1), (both, 50):
        shapes = ({1: torch.export.Dim("T", min=1)},)
        compiled = roulade.compile(model, (torch.randn(2, 50, 8),), dynamic_shapes=shapes)
        assert any(f"[{2 * rows}x8x1000]" in task.name for task in compiled.report.tasks)
        for x in torch.randn(2, 1, 8), torch.randn(2, 7, 8):
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count, k, axis", [(1001, 5, 1), (640, 1, 0)])
def test_the_largest_few_are_those_of_a_stable_sort(count, k, axis):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((6, count), "float32")
    rows[1], rows[2], rows[3] = rows[1].round(), -np.inf, np.arange(count)
    rows[4, [3, 500, count - 1]], rows[5, :-2] = np.nan, -np.inf
    x = torch.from_numpy(rows).movedim(1, axis).contiguous()
    compiled = roulade.compile(lambda x: x.topk(k, axis), (x,), check=False)
    want = [y.narrow(axis, 0, k) for y in x.sort(dim=axis, descending=True, stable=True)]
    torch.testing.assert_close(list(compiled(x)), want, rtol=0, atol=0, equal_nan=True)
    assert not any(task.name.endswith(f"sort[6x{count}]") for task in compiled.report.tasks)
