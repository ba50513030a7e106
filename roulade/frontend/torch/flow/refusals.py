"""How tracing gives up on a piece of Python."""

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..diagnostics.lines import Line, users_line


class Refusal(BaseException):
    """Something cannot be captured. The model's own `except Exception` must not hide that."""

    def __init__(self, reason: str, line: Line | None = None) -> None:
        self.reason, self.line = reason, line or users_line()

    def __str__(self) -> str:
        return f"{self.reason}\n  at {self.line}" if self.line else self.reason


class Conflict(Refusal):
    """No one type covers a variable's values. A loop's may settle after its first trips."""


class Needless(Refusal):
    """The loop is better run than captured, which calls for no note."""


def reason_for(error: BaseException) -> str:
    """Why a body could not be traced, as the end of a sentence about its loop or branch."""
    if isinstance(error, Refusal):
        reason, line = error.reason, error.line
    elif isinstance(error, GuardOnDataDependentSymNode) or "non-nested SymInt" in str(error):
        reason, line = "Python needs a number that is known only at run time", users_line(error)
    else:
        text = str(error).partition("\n")[0]
        reason, line = f"tracing it raised {type(error).__name__}: {text}", users_line(error)
    here = users_line()
    is_elsewhere = line and (not here or (line.file, line.number) != (here.file, here.number))
    return f"{reason}, at {line}" if is_elsewhere else reason
