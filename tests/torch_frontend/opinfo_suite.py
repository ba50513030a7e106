"""Runs the operators of PyTorch's OpInfo database through `roulade.compile`.

    python tests/torch_frontend/opinfo_suite.py [PATTERN] [--shard 0/2] [--log FILE] [--samples 3]

An operator passes if its first sample and a seeded choice of the others all do. Samples are of
float32, or else of the first of a few dtypes that the operator takes on a CPU. Their tensors are
the model's inputs, so that nothing folds. A complex tensor goes in and out as pairs of reals.
Floats must be close to PyTorch's, or else to what it gives in float64.
Random and uninitialised results are compared by shape and dtype. The exit code is 1 if any result
is wrong, a process dies, or there is an error that is no refusal.
"""

import argparse
import copy
import gc
import json
import multiprocessing
import os
import random
import re
import resource
import sys
import tempfile
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import roulade

KINDS = "passed", "unsupported", "wrong", "error", "crashed"
DTYPES = torch.float32, torch.int64, torch.complex64, torch.bool
SECONDS = 300  # Of CPU time, for one operator.
UNINITIALISED = re.compile(r"(new_)?empty.*|resize_(as_)?")
# PyTorch does not say which of several equal elements these pick, so only the values count.
ANY_INDEX = re.compile(r"topk|kthvalue|(nan)?median|mode|sort")


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    named = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}
    on_cpu = (name for name in named if not name.startswith("jiterator"))  # Those need CUDA.
    return {name: named[name] for name in on_cpu if dtype_for(named[name])}


def dtype_for(op):
    return next((dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")), None)


def samples_of(op, count):
    torch.manual_seed(0)
    first, *others = list(op.sample_inputs("cpu", dtype_for(op))) or [None]
    return [first, *random.Random(0).sample(others, min(count - 1, len(others)))] if first else []


def as_model(op, samples):
    """One function for all the samples, since each compile has a fixed cost, and its arguments."""
    leaves, tree = pytree.tree_flatten([(s.input, s.args, s.kwargs) for s in samples])
    tensors = {k: x for k, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
    is_complex = {k: x.is_complex() for k, x in tensors.items()}
    leaves = [None if k in tensors else x for k, x in enumerate(leaves)]
    function = _unseeded(op)

    def model(*given):
        filled = list(leaves)
        for (k, paired), x in zip(is_complex.items(), given, strict=False):
            filled[k] = torch.view_as_complex(x) if paired else x
        calls = pytree.tree_unflatten(filled, tree)
        results = [function(x, *args, **kwargs) for x, args, kwargs in calls]
        return [[_real(y) for y in pytree.tree_leaves(result)] for result in results]

    return model, tuple(_real(x.detach()) for x in tensors.values()) or (torch.zeros(1),)


def _unseeded(op):
    """The database wraps a random operator in a function that seeds PyTorch, as no model does."""
    names = getattr(getattr(op.op, "__code__", None), "co_names", ())
    if "wrapper_set_seed" not in names:
        return op.op
    scope = op.op.__globals__ | {"wrapper_set_seed": lambda f, *args, **kwargs: f(*args, **kwargs)}
    return type(op.op)(op.op.__code__, scope, None, op.op.__defaults__, op.op.__closure__)


def _real(x):
    is_complex = isinstance(x, torch.Tensor) and x.is_complex()
    return torch.view_as_real(x.resolve_conj()) if is_complex else x


def _copies(args):
    """With their strides, and their places in a larger storage."""
    return [copy.deepcopy(x) if x.layout == torch.strided else x.clone() for x in args]


def check(name, count):
    """Raises AssertionError if a result is wrong."""
    op = operators()[name]
    model, args = as_model(op, samples_of(op, count))
    before = torch.get_rng_state()
    expected = model(*_copies(args))
    is_open = UNINITIALISED.fullmatch(name) or not before.equal(torch.get_rng_state())
    results = roulade.compile(model, tuple(_copies(args)), check=False)(*_copies(args))
    try:
        _compare(name, results, expected, is_open)
    except AssertionError as error:
        try:  # The rounding may be PyTorch's own, as in matrix_exp.
            exact = model(*(x.double() if x.dtype == torch.float32 else x for x in _copies(args)))
            rounded = pytree.tree_map(_like, exact, expected)
            _compare(name, results, rounded, is_open)
        except Exception:
            raise error from None


def _like(x, other):
    return x.to(other.dtype) if isinstance(x, torch.Tensor) else x


def _compare(name, results, expected, is_open):
    for mine, theirs in zip(results, expected, strict=True):
        for k, (got, want) in enumerate(zip(mine, theirs, strict=True)):
            if not isinstance(want, torch.Tensor):
                assert got == want, f"{got} is not {want}"
            elif is_open or (k and ANY_INDEX.fullmatch(name)):
                assert (got.shape, got.dtype) == (want.shape, want.dtype), "shape or dtype"
            else:
                tolerance = 1e-2 if want.itemsize == 2 else 1e-4
                tolerance *= want.is_floating_point()
                torch.testing.assert_close(
                    got, want, rtol=tolerance, atol=tolerance, equal_nan=True
                )


def outcome(name, count=3):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            check(name, count)
    except roulade.UnsupportedError as error:
        return "unsupported", str(error)
    except roulade.ModelError as error:  # What PyTorch itself cannot export is refused too.
        is_refusal = str(error).startswith("torch.export could not trace")
        return "unsupported" if is_refusal else "error", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception as error:
        return "error", repr(error)
    return "passed", ""


def outcome_apart(name, count):
    """In a child process, so that a crash is one operator's."""

    def work():
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
        kind, reason = outcome(name, count)
        sender.send((kind, " ".join(re.sub(r" \[/.*", "", reason).split())[:400]))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    return receiver.recv() if receiver.poll() else ("crashed", f"exit code {child.exitcode}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names")
    parser.add_argument("--shard", default="0/1", help="K/N takes every Nth operator from the Kth")
    parser.add_argument("--samples", type=int, default=3, help="the most for each operator")
    parser.add_argument("--log", type=Path, help="keeps outcomes, and skips those that it has")
    parser.add_argument("--retry", action="store_true", help="skips only the log's passes")
    options = parser.parse_args()
    shard, shards = map(int, options.shard.split("/"))
    names = [name for name in operators() if re.search(options.pattern, name)][shard::shards]
    lines = options.log.read_text().split("\n")[:-1] if options.log and options.log.exists() else []
    known = {name: (kind, reason) for name, kind, reason in map(json.loads, lines)}
    counts = Counter(dict.fromkeys(KINDS, 0))
    torch.set_num_threads(1)  # Its threads would not survive a fork.
    with tempfile.TemporaryDirectory() as folder, Path(options.log or os.devnull).open("a") as log:
        os.environ["ROULADE_CACHE"] = folder
        outcome("addcmul")  # The children inherit what a first compile imports and builds.
        gc.freeze()  # A collection in a child would copy every page.
        for name in names:
            if name not in known or (options.retry and known[name][0] != "passed"):
                known[name] = outcome_apart(name, options.samples)
                print(json.dumps([name, *known[name]]), file=log, flush=True)
            kind, reason = known[name]
            counts[kind] += 1
            if kind != "passed":
                print(f"{kind:12} {name}  {reason}", flush=True)
    print(f"{counts.total()} operators:", ", ".join(f"{n} {kind}" for kind, n in counts.items()))
    return int(counts["wrong"] + counts["error"] + counts["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
