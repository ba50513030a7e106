"""The backend of `torch.compile(model, backend="roulade")`. See docs/torch-compile.md.

`recurrent` has Dynamo hand recurrent layers over whole, `propagation` finds what each node of its
graph does, `cutting` divides the graph between PyTorch and Roulade, and a `Partition` runs ours.
"""

from .graphs import backend
