"""The operators that models were found to wait for, and every primitive at two sizes."""

import argparse
import logging
import math
import statistics
import time

import results
import torch
from operators import table
from torch.nn import functional as F

randn, rand = torch.randn, torch.rand

# A function, and what makes its arguments.
TAIL = {
    "softplus": (F.softplus, lambda: [randn(256, 1024)]),
    "log": (torch.log, lambda: [rand(256, 1024) + 1e-9]),
    "sin": (torch.sin, lambda: [100 * randn(256, 1024)]),
    "topk": (lambda x: tuple(x.topk(4)), lambda: [randn(1, 51865)]),
    "cumsum": (lambda x: x.cumsum(-1), lambda: [rand(1, 200_000)]),
    "nonzero": (lambda x: torch.nonzero(x > 1), lambda: [randn(200_000)]),
    "searchsorted": (torch.searchsorted, lambda: [randn(10_000).sort()[0], randn(10_000)]),
    "fft": (lambda x: torch.fft.rfft(x).abs(), lambda: [randn(64, 2048)]),
}

_UNARY = """neg abs sqrt floor round exp expm1 log log2 log10 log1p sin cos tan asin acos atan
    sinh cosh tanh asinh atanh erf erfc sigmoid lgamma"""
_BINARY = "add mul div fmod pow maximum lt atan2 copysign"
# Functions of two square matrices of numbers between 0 and 1, and of indices into their rows.
SWEEP = {
    **{name: lambda x, y, i, f=name: getattr(torch, f)(x) for name in _UNARY.split()},
    **{name: lambda x, y, i, f=name: getattr(torch, f)(x, y) for name in _BINARY.split()},
    **{
        f"{name} of float64": lambda x, y, i, f=name: getattr(x.double(), f)()
        for name in ("exp", "log", "sin", "tanh", "erf")
    },
    "pow of float64": lambda x, y, i: x.double() ** y.double(),
    "digamma": lambda x, y, i: x.digamma(),
    "erfinv": lambda x, y, i: (x * 0.99).erfinv(),
    "integer pow": lambda x, y, i: i ** (i & 3),
    "integer div by a tensor": lambda x, y, i: 1000 // (i + 1),
    "integer div": lambda x, y, i: i // 7,
    "cast": lambda x, y, i: (x * 100).long(),
    "where": lambda x, y, i: torch.where(x > y, x, 0),
    "arange": lambda x, y, i: i + torch.arange(len(x)),
    "transpose": lambda x, y, i: x.T.contiguous(),
    "concat": lambda x, y, i: torch.cat([x, y], 1),
    "pad": lambda x, y, i: F.pad(x, (3, 3), "reflect"),
    "sum": lambda x, y, i: x.sum(1),
    "sum of columns": lambda x, y, i: x.sum(0),
    "max": lambda x, y, i: x.amax(1),
    "argmax": lambda x, y, i: x.argmax(1),
    "softmax": lambda x, y, i: x.softmax(1),
    "matmul": lambda x, y, i: x @ y,
    "gather": lambda x, y, i: x.gather(1, i),
    "rows": lambda x, y, i: x[i[0]],
    "scatter_add": lambda x, y, i: x.scatter_add(1, i, y),
    "index_add": lambda x, y, i: x.index_add(0, i[0], y),
    "cumsum": lambda x, y, i: x.cumsum(1),
    "cummax": lambda x, y, i: x.cummax(1)[0],
    "logcumsumexp": lambda x, y, i: x.logcumsumexp(0),
    "sort": lambda x, y, i: x.sort(1)[0],
    "topk": lambda x, y, i: x.topk(8)[0],
    "smallest": lambda x, y, i: x.flatten().topk(8, largest=False)[0],
    "median": lambda x, y, i: x.median(),
    "unique": lambda x, y, i: i.unique(),
    "bincount": lambda x, y, i: i.flatten().bincount(),
    "masked select": lambda x, y, i: x[x > y],
    "grid_sample": lambda x, y, i: F.grid_sample(
        x[None, None], torch.stack([x, y], -1)[None], align_corners=True
    ),
    "randn": lambda x, y, i: torch.randn_like(x),
    "multinomial": lambda x, y, i: x.multinomial(len(x), replacement=True),
    "bucketize": lambda x, y, i: torch.bucketize(x, y[0].cumsum(0) / len(y)),
    "nonzero": lambda x, y, i: (x > y).nonzero(),
    "rfft": lambda x, y, i: torch.fft.rfft(x, norm="ortho").abs(),
    "rfft of prime length": lambda x, y, i: torch.fft.rfft(
        x.view(16, -1)[:, : PRIMES[len(x)]], norm="ortho"
    ).abs(),
    "cholesky": lambda x, y, i: torch.linalg.cholesky((x + x.T) / len(x) + 2 * torch.eye(len(x))),
    "solve": lambda x, y, i: torch.linalg.solve(x + len(x) * torch.eye(len(x)), y),
    "triangular solve": lambda x, y, i: torch.linalg.solve_triangular(
        x / len(x), y, upper=False, unitriangular=True
    ),
}
RANDOM = "randn", "multinomial"
SIDES = 128, 512
PRIMES = {128: 1021, 512: 16381}
NMS = "NonMaxSuppression"  # PyTorch lacks it, so ONNX Runtime takes its place.
SLOW, GROWS = 3, 2  # Times PyTorch's time, and times its growth.


def case(name):
    """A function and its arguments, the same in every process."""
    function, arguments = TAIL[name]
    torch.manual_seed(0)
    return function, tuple(arguments())


def seconds(functions, args, rounds):
    """Of a call of each. They take turns in this process, since there are so many cases."""
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, own in zip(functions, times, strict=True):
            function(*args)
            start = time.perf_counter()
            for _ in range(5):
                function(*args)
            own.append((time.perf_counter() - start) / 5)
    return [statistics.median(own) if own else math.nan for own in times]


def checked(function, args, is_random=False):
    import roulade

    compiled = roulade.compile(function, args, check=False)
    tolerance = math.inf if is_random else 1e-4
    torch.testing.assert_close(compiled(*args), function(*args), rtol=1e-4, atol=tolerance)
    return compiled


def suppression(n):
    """Both ways to keep 100 boxes for each of 4 classes, of which a tenth are candidates."""
    import onnx
    import onnxruntime

    import roulade

    count = n * n // 16
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
    g (float[1, {count}, 4] boxes, float[1, 4, {count}] scores) => (int64[?, 3] kept)
        <int64[1] limit = {{100}}, float[1] overlap = {{0.5}}, float[1] least = {{0.9}}> {{
        kept = NonMaxSuppression(boxes, scores, limit, overlap, least)
    }}""")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    args = rand(1, count, 4).numpy(), rand(1, 4, count).numpy()
    functions = [
        lambda boxes, scores: session.run(None, {"boxes": boxes, "scores": scores})[0],
        roulade.compile(model, check=False),
    ]
    torch.testing.assert_close(*(function(*args) for function in functions))
    return functions, args


def rivals(name, n):
    """The original and ours, and their arguments."""
    torch.manual_seed(0)
    if name == NMS:
        return suppression(n)
    args = rand(n, n), rand(n, n), torch.randint(n, (n, n))
    return [SWEEP[name], checked(SWEEP[name], args, name in RANDOM)], args


def swept(name, rounds):
    row, ratios = {"Operator": name}, []
    for n in SIDES:
        theirs, ours = seconds(*rivals(name, n), rounds)
        ratios.append(theirs / ours)
        row |= {f"{n}x{n}": f"{ours * 1e3:.3f}", f"Ratio at {n}": f"{ratios[-1]:.2f}x"}
    faults = {"slow": min(ratios) < 1 / SLOW, "grows faster": ratios[1] * GROWS < min(ratios[0], 1)}
    return row | {"Fault": ", ".join(fault for fault, holds in faults.items() if holds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--sweep", action="store_true", help="the primitives, at two sizes")
    parser.add_argument("--check", action="store_true", help="compare results, and time nothing")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    logging.getLogger("roulade").setLevel(logging.WARNING)
    if options.sweep:
        rounds = 0 if options.check else options.rounds
        rows = [swept(name, rounds) for name in options.names or [*SWEEP, NMS]]
        results.show("Our milliseconds, and PyTorch's time over ours", rows)
    elif options.check:
        for name in options.names or TAIL:
            print(name, [task.name for task in checked(*case(name)).report.tasks])
    else:
        table("tail", options.names or TAIL, 0, options.rounds)


if __name__ == "__main__":
    main()
