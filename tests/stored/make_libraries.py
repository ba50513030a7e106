"""Writes the libraries of the present format. Never run it once that format has been released."""

import tempfile
from pathlib import Path

import torch

import roulade
from roulade_runtime.description import FORMAT


class Totals(torch.nn.Module):
    """It has fixed and growing state, a loop, a size from data, an argument that it writes to,
    and a second method.
    """

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(12.0).reshape(4, 3))
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("seen", torch.zeros(0, dtype=torch.int64))

    def forward(self, ids, calls):
        totals = self.total + self.table[ids].cumsum(0)
        self.total.copy_(totals[-1])
        self.seen = torch.cat([self.seen, ids])
        calls += 1
        return {"totals": totals, "odd": self.seen[self.seen % 2 == 1]}

    def forget(self):
        self.seen = self.seen[:0]


if __name__ == "__main__":
    example, shapes = (torch.tensor([1, 2]), torch.tensor(0)), ({0: torch.export.Dim("T")}, None)
    for executor in "graph", "vm":
        name = f"format-{FORMAT}-{executor}.so"
        options = {"executor": executor, "target": "x86-64", "threads": 1}
        options["methods"] = {"forget": roulade.Method(())}
        with tempfile.TemporaryDirectory() as folder:  # The header is not kept.
            model = roulade.compile(Totals().eval(), example, dynamic_shapes=shapes, **options)
            model.export(Path(folder, name))
            Path(__file__).with_name(name).write_bytes(Path(folder, name).read_bytes())
