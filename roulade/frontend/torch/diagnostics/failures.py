"""Words for what went wrong in PyTorch's tracing: where, why, and what to do."""

import re
import traceback

from torch import nn

from roulade_runtime.report import printable

from ....errors import ModelError, RouladeError
from ..nodes import ROOT
from .lines import Line, causes, is_users, users_line
from .scripts import scripted_in, scripted_refusal

_BRANCH = (
    "Python cannot branch on a tensor's values, or count or index with them",
    "Move the test into a function of the model that has a source file, or use torch.where.",
)
_LEAVES = (
    "the tensor leaves PyTorch here, and has no values while it is traced",
    "Write this step with PyTorch's operators, or move it out of the model.",
)
_SHARED = (
    "the model writes to a tensor that shares its memory with another weight, buffer or argument",
    "Give each tensor that is written memory of its own, with .clone().",
)
_KEPT = (
    "the model keeps or writes a tensor in a way that tracing cannot follow",
    "Keep it in a buffer, or pass it in and return it. Gradients cannot be taken inside a model.",
)
_WRITES = (
    "the body of a loop or a branch writes to a tensor from outside, or returns one unchanged",
    "Compute a new tensor instead, or return a .clone().",
)
_OPAQUE = (
    "the model holds an object of C++, as a statically quantised layer does",
    "Compile the model from before `convert`, with its observers off.",
)
# From what PyTorch says to what is said in its place.
_KNOWN = {
    r"data-dependent expression|Data-dependent (branching|jump)|DataDependentOutput": _BRANCH,
    r"\.numpy\(\) is not supported|Cannot access data pointer|tolist\(\) with non-int": _LEAVES,
    r"expected compiled_fn to be GraphModule|aliased inputs|duplicated inputs": _SHARED,
    r"fake tensor in the exported program|Pls register it as buffer": _KEPT,
    r"Encountered (input mutation|aliasing)|might be (modifying|aliasing)": _WRITES,
    r"__obj_flatten__": _OPAQUE,
}
_IN_BODY = (
    "The bodies of torch.cond, while_loop and scan may only compute tensors, and the results of "
    "two branches, or of two trips, must agree in dtype and rank: change this line so that they do."
)
_OTHERWISE = (
    "Check that the model runs in PyTorch on the example inputs. If it does, write this step "
    "with other operators, or move it out of the model."
)
# Where PyTorch's messages go on to graphs, stacks and advice for its own developers.
_ASIDE = re.compile(
    r"\n\s*(\n|Hint:|Developer debug|Higher Order Op|from user code|While executing|Caused by"
    r"|For more |File \"|graph\(|def forward)"
)
_SAID_AT_MOST = 600


def explained(error: Exception, purpose: str, suspect: Line | None = None) -> RouladeError:
    """`suspect` is named if the error happened outside the user's code."""
    line, running = users_line(error), _running_modules(error)
    if (path := _scripted_cause(error, running, line)) is not None:
        return scripted_refusal(path, line)
    why, advice = _diagnosis(error)
    path = _path_of(running[-1], running[0]) if running else ""
    inside = f" in {path} ({type(running[-1]).__name__})" if path else ""
    # A model that is made of PyTorch's own layers has no lines, but the call of `compile` has.
    line = line or suspect or (users_line() if running else None)
    where = f"\n  at {line}" if line else ""
    return ModelError(f"torch.export could not {purpose}{inside}: {why}{where}\n{advice}")


def is_users_own(error: BaseException) -> bool:
    """Whether the user's code raised it, so that its traceback is worth showing."""
    return is_users(traceback.extract_tb(error.__traceback__)[-1].filename)


def _diagnosis(error: Exception) -> tuple[str, str]:
    chain = [error] if is_users_own(error) else list(causes(error))
    for pattern, known in _KNOWN.items():
        if any(re.search(pattern, _brief(cause)) for cause in chain):
            return known
    if not type(error).__module__.startswith("torch._dynamo"):
        return _brief(error), _OTHERWISE
    # Dynamo wraps what went wrong in errors of its own, and the innermost says the most.
    return _brief(chain[-1]), _IN_BODY


def _brief(error: BaseException) -> str:
    text = _ASIDE.split(str(error).strip())[0].replace("Explanation: ", "")
    text = re.sub(r"FakeTensor\(\.\.\., ", "Tensor(", " ".join(text.split()))
    kind = "" if type(error).__module__.startswith("torch._dynamo") else type(error).__name__
    return printable(": ".join(filter(None, (kind, text[:_SAID_AT_MOST]))))


def _running_modules(error: Exception) -> list[nn.Module]:
    """Those whose calls the error ended, from the outermost."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return [owner for owner in owners if isinstance(owner, nn.Module)]


def _scripted_cause(error: Exception, running: list[nn.Module], line: Line | None) -> str | None:
    """The path of a scripted module that was running, or that export failed on afterwards."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    exported = (frame.f_locals.get("mod") for frame in frames)
    root = next((x for x in exported if isinstance(x, nn.Module)), None)
    for module in [*running, *(scripted_in(root) if root is not None and not line else ())]:
        if module in scripted_in(module):
            return "" if root is None else _path_of(module, root)
    return None


def _path_of(module: nn.Module, root: nn.Module) -> str:
    path = next((path for path, other in root.named_modules() if other is module), "")
    return printable(path.partition(f"{ROOT}.")[2])
