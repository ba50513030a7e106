"""Memory that may last from one call to the next, with the tensors that are views of it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..dimensions import is_fixed


class Form(Enum):
    """How what the model keeps is held in a tensor."""

    TENSOR = "as it is"
    COMPLEX = "as pairs of real numbers"
    SIZE = "as the first extent of an empty tensor, on which tracing may branch"
    NUMBER = "as a scalar"


class Strided(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Member(NamedTuple):
    view: Strided | None  # None for the whole.
    identity: int  # Equal for the names of one Python object.
    is_parameter: bool = False


@dataclass(eq=False, repr=False)
class Variable:
    members: dict[str, Member]  # By path.
    form: Form
    dtype: torch.dtype
    shape: tuple[int, ...]  # At the traced call.
    varying: frozenset[int] = frozenset()  # Axes.
    data: Tensor | None = None  # Its value, if no call has computed it.
    output: int | None = None  # Or else its place among the outputs of that call's program,
    origin: "Variable | None" = None  # and the variable that the call only passed on, if any.
    # Whether it shares memory with a tensor that is not a member, so that it must not be written.
    entangled: bool = False
    whole: Any = None  # The traced tensor that it was made from.

    @property
    def path(self) -> str:
        return next(iter(self.members))

    @property
    def extents(self) -> tuple[int | None, ...]:
        return tuple(None if k in self.varying else n for k, n in enumerate(self.shape))

    def name_of(self, axis: int) -> str:
        return self.path if self.form is Form.SIZE else f"{self.path}.shape[{axis}]"

    def let_grow(self, axes: Mapping[str, frozenset[int]]) -> None:
        if not any(member.view for member in self.members.values()):
            self.varying |= {k for k in axes.get(self.path, ()) if k < len(self.shape)}

    def accepts(self, other: "Variable") -> bool:
        if (self.form, self.dtype, len(self.shape)) != (other.form, other.dtype, len(other.shape)):
            return False
        return all(a is None or a == b for a, b in zip(self.extents, other.extents, strict=True))

    def accepts_constant(self, x: Tensor) -> Tensor | None:
        """The value that a constant in its place gives it, if that fits."""
        if (
            any(member.identity == id(x) for member in self.members.values())
            and self.data is not None
        ):
            return self.data
        (other,) = group({self.path: x})
        return other.data if len(self.members) == 1 and self.accepts(other) else None

    def accepts_number(self, atom: Any) -> Tensor | None:
        """The same for a Python number, as a heap has it."""
        kind, number = atom if isinstance(atom, tuple) and len(atom) == 2 else (None, 0)
        if self.form is Form.SIZE and kind is int and number >= 1:
            return torch.empty(number, 0)
        if self.form is Form.NUMBER and _NUMBERS.get(kind) == self.dtype:
            return torch.tensor(float(number) if kind is float else number, dtype=self.dtype)
        return None

    def install(self, placeholder: Tensor) -> tuple[Tensor | None, dict[str, Any]]:
        """Its memory while a call is traced, and what each path is to hold."""
        if self.form in (Form.SIZE, Form.NUMBER):
            number = placeholder.shape[0] if self.form is Form.SIZE else placeholder.item()
            return None, dict.fromkeys(self.members, number)
        whole, made = placeholder.clone(), dict[int, Tensor]()
        for member in self.members.values():
            if member.identity not in made:
                x = whole.as_strided(*member.view) if member.view else whole.detach()
                made[member.identity] = torch.view_as_complex(x) if self.form is Form.COMPLEX else x
                made[member.identity]._is_param = member.is_parameter
        return whole, {path: made[member.identity] for path, member in self.members.items()}


_NUMBERS: dict[Any, torch.dtype] = {int: torch.int64, float: torch.float64, bool: torch.bool}
_SYMBOLIC: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def number_variable(path: str, number: Any) -> Variable:
    is_size = isinstance(number, torch.SymInt) and not free_unbacked_symbols(number)
    if is_size and number.node.expr.is_positive:
        return _variable({path: Member(None, 0)}, torch.empty(number, 0), Form.SIZE, {0})
    scalar = torch.scalar_tensor(number, dtype=_NUMBERS[_SYMBOLIC[type(number)]])
    return _variable({path: Member(None, 0)}, scalar, Form.NUMBER)


def group(tensors: Mapping[str, Tensor], bases: Iterable[Tensor] = ()) -> list[Variable]:
    """Variables for tensors of one storage. Those that overlap are views of a tensor that has all.

    That is one of them, a tensor that they are views of, or one of `bases`.
    """
    alike = defaultdict[Any, dict[str, Tensor]](dict)
    for path, x in tensors.items():
        alike[x.dtype, str((x.shape, x.stride(), x.storage_offset()))][path] = x
    distinct = [next(iter(same.values())) for same in alike.values()]
    spans = [_span(x) for x in distinct]
    if len(distinct) == 1 or (None not in spans and _are_disjoint(spans)):
        return [_whole(same) for same in alike.values()]
    if None not in spans and len({x.dtype for x in distinct}) == 1 and not distinct[0].is_complex():
        low, high = min(s[0] for s in spans if s), max(s[1] for s in spans if s)
        covers = [*distinct, *bases, *(x._base for x in distinct if x._base is not None)]
        if type(distinct[0]) in (Tensor, nn.Parameter):
            covers.append(distinct[0].detach().as_strided([high - low], [1], low))
        for cover in covers:
            span = _span(cover) if cover.dtype == distinct[0].dtype else None
            if span and cover.is_contiguous() and span[0] <= low and high <= span[1]:
                return [_variable({p: _member(x, cover) for p, x in tensors.items()}, cover)]
    found = [_whole(same) for same in alike.values()]
    for variable in found:
        variable.entangled = True
    return found


def _whole(tensors: Mapping[str, Tensor]) -> Variable:
    members, x = {p: _member(x) for p, x in tensors.items()}, next(iter(tensors.values()))
    if x.is_complex():
        return _variable(members, torch.view_as_real(x.resolve_conj()), Form.COMPLEX)
    return _variable(members, x)


def _member(x: Tensor, cover: Tensor | None = None) -> Member:
    view = None
    if cover is not None and (x.shape != cover.shape or not x.is_contiguous()):
        offset = int(x.storage_offset() - cover.storage_offset())
        view = Strided(tuple(map(int, x.shape)), tuple(map(int, x.stride())), offset)
    return Member(view, id(x), isinstance(x, nn.Parameter))


def _variable(
    members: dict[str, Member], x: Tensor, form: Form = Form.TENSOR, varying: Iterable[int] = ()
) -> Variable:
    symbolic = {k for k, n in enumerate(x.shape) if not is_fixed(n)}
    hints = (n if isinstance(n, int) else n.node.hint for n in x.shape)
    shape = tuple(2 if n is None else int(n) for n in hints)
    variable = Variable(members, form, x.dtype, shape, frozenset({*varying, *symbolic}))
    if type(x) in (Tensor, nn.Parameter):
        variable.data = x.detach()
    else:
        variable.whole = x
    return variable


def _span(x: Tensor) -> tuple[int, int] | None:
    """Its first element's place in its storage, and one past its last."""
    if not all(map(is_fixed, (*x.shape, *x.stride(), x.storage_offset()))):
        return None
    reach = sum((int(n) - 1) * int(step) for n, step in zip(x.shape, x.stride(), strict=True))
    return (start := int(x.storage_offset())), start + (reach + 1 if x.numel() else 0)


def _are_disjoint(spans: list[Any]) -> bool:
    ordered = sorted(spans)
    return all(a[1] <= b[0] for a, b in pairwise(ordered))
