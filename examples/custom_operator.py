"""A PyTorch operator that Roulade does not know: defined in TE, then scheduled, then tuned."""

from typing import Any

import torch
from torch import Tensor, nn
from tvm import te

import roulade


@torch.library.custom_op("example::distances", mutates_args=())
def distances(x: Tensor, centres: Tensor) -> Tensor:
    return (x[:, :, None] - centres).abs().sum(1)


distances.register_fake(lambda x, centres: x.new_empty(x.shape[0], centres.shape[1]))


class Quantiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.centres = nn.Linear(40, 64), nn.Parameter(torch.randn(64, 256))

    def forward(self, x: Tensor) -> Tensor:
        return (-distances(self.project(x), self.centres)).softmax(1)


def main(trials: int = 48) -> None:
    model, x = Quantiser().eval(), torch.randn(128, 40)

    def show(**options: Any) -> None:
        compiled = roulade.compile(model, (x,), **options)
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-3, atol=1e-4)
        print(compiled.report)

    @roulade.custom_op("example::distances")
    def definition(x: te.Tensor, centres: te.Tensor) -> te.Tensor:
        k, shape = te.reduce_axis((0, x.shape[1])), (x.shape[0], centres.shape[1])
        return te.compute(shape, lambda i, j: te.sum(te.abs(x[i, k] - centres[k, j]), k), "sums")

    show()

    @definition.schedule
    def tiled(sch: Any) -> None:
        block = sch.get_sblock("sums")
        i, j, k = sch.get_loops(block)
        rows, row = sch.split(i, sch.sample_perfect_tile(i, 2, 8))
        columns, lanes = sch.split(j, sch.sample_perfect_tile(j, 2, 64))
        sch.reorder(rows, columns, k, row, lanes)
        sch.reverse_compute_at(sch.cache_write(block, 0, "global"), columns)
        sch.parallel(rows)
        sch.unroll(row)
        sch.vectorize(lanes)
        sch.decompose_reduction(block, k)

    show(tune=roulade.Tuning(trials=trials))


if __name__ == "__main__":
    main()
