"""What loops and branches have in common: a body that is first probed, and then recorded.

A probe runs the body on fake tensors with no graph behind them, sees what it changes, and undoes
that. It settles the forms of those values, so that the body needs recording only once.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from ..diagnostics.lines import users_line
from . import markers, sharing
from .columns import columns_of
from .forms import Form, covering, outline
from .memory import Accesses, Origin, Storage
from .refusals import Conflict, Refusal
from .runs import Run, Spec, Supply, Table
from .scope import Scope
from .session import current
from .snapshots import Place, Snapshot
from .symbols import Bool, Facts, Int, fake_mode, is_open, number_of, settled, shape_env

NESTING_LIMIT = 32


class Region:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.session, self.memory = current(), current().memory
        self.before = Snapshot(roots)
        for x in self.before.tensors:
            self.memory.catch_up(x)
        self.accesses = Accesses(next(self.memory.clock))
        self.scope = Scope(self.before, set(shape_env().var_to_range))
        self.forms: dict[Place, Form] = {}
        self.result: Any = None  # Of a branch, while it is in no variable.
        self.first_trip_differs = False
        # Within another's probe nothing is recorded. Running the body again all the same would take
        # time exponential in the depth of nesting.
        self.is_recorded = not self.session.probes
        if len(self.session.regions) >= NESTING_LIMIT:
            raise Refusal(f"loops and branches on data are nested over {NESTING_LIMIT} deep")

    def __enter__(self) -> Any:
        self.session.regions.append(self)
        self.memory.watching.append(self.accesses)
        return self

    def __exit__(self, *error: object) -> None:
        self.session.regions.pop()
        self.memory.watching.pop()

    @contextmanager
    def probing(self) -> Iterator[None]:
        facts, depth = Facts(fake_mode()), len(markers.scopes())
        stale, modules = set(self.memory.stale), self.session.tracer.module_stack.copy()
        outer = [(x, dict(x.written)) for x in self.memory.watching[:-1]]
        self.session.probes += 1
        try:
            with disable_proxy_modes_tracing():
                yield
        finally:
            self.session.probes -= 1
            self.undo()
            for accesses, written in outer:
                accesses.written = written
            facts.restore()
            del markers.scopes()[depth:]
            shape_env().pending_fresh_unbacked_symbols.clear()
            self.memory.stale, self.session.tracer.module_stack = stale, modules

    def undo(self) -> None:
        self.before.restore()
        for storage, version in self.accesses.written.items():
            storage.version = version

    @contextmanager
    def body(self) -> Iterator[None]:
        """Follows a marker that opens a body, and checks there what PyTorch presumes in it."""
        yield
        for x in self.before.tensors:
            self.memory.catch_up(x)
        sharing.check()
        presumed = [] if self.session.probes else markers.scopes()[-1].presumed()
        markers.forget()
        for expr in presumed:
            require(number_of(expr), f"{users_line()}: a size does not fit in here")

    @property
    def written(self) -> list[Storage]:
        return list(self.accesses.written)

    def join(self, places: Iterable[Place]) -> bool:
        """Widens the forms to cover what the places hold now. Gives whether any changed."""
        old = dict(self.forms)
        for place in dict.fromkeys([*old, *places]):
            with naming(place):
                form = old.get(place) or outline(place.before(), self.scope)
                self.forms[place] = form.join(place.read(), self.scope)
        return self.forms != old

    def flatten(self) -> list[Tensor]:
        tensors = []
        for place, form in self.forms.items():
            with naming(place):
                tensors += form.flatten(place.read())
        return tensors

    def build(self, supply: Supply) -> None:
        for place, form in self.forms.items():
            place.write(form.build(supply))


class Outputs(Supply):
    """The tensors that a marker's token stands for. `sources` has what each may be, in Python."""

    def __init__(self, token: Tensor, sources: Sequence[Sequence[Tensor | Origin]]) -> None:
        self.token, self.sources, self.taken = token, sources, 0

    def take(self, spec: Spec) -> Tensor:
        slot, self.taken = self.taken, self.taken + 1
        shape = spec.extents(partial(markers.size, self.token, slot))
        x = markers.tensor(self.token, slot, shape, spec.dtype)
        return current().memory.link(x, self.sources[slot])

    def overwrite(self, storages: Iterable[Storage]) -> None:
        for owner in (storage.owner for storage in storages):
            owner.copy_(markers.contents(self.token, self.taken, list(owner.shape), owner.dtype))
            self.taken += 1


@contextmanager
def naming(place: object) -> Iterator[None]:
    try:
        yield
    except Conflict as conflict:
        if conflict.reason.startswith("is "):
            conflict.reason = f"{place} {conflict.reason}"
        raise


def require(condition: Bool, message: str) -> None:
    """Ends a call with the message, unless the condition holds."""
    condition = settled(condition)
    if condition is False:
        torch._assert_async(torch.zeros((), dtype=torch.bool), message)
    elif not is_open(condition) and not current().regions:
        torch._check(condition, lambda: message)
    elif condition is not True:
        markers.check(condition, message)


def assume(fact: Bool) -> None:
    if is_open(fact):
        markers.assume(fact)


def table_of(items: Sequence[Any], *others: Any, form: Form | None = None) -> Table:
    """All the items of a list, in one table whose form covers the others too."""
    if len(items) == 1 and type(items[0]) is Run and not others and not form:
        return items[0].pack()
    with Region([]) as region, region.probing(), naming("an item of a list"):
        form = covering([*others, *items], region.scope, form)
    return Table(form, columns_of(items, form))


def index_below(token: Tensor, trips: Int | None) -> Int:
    index = markers.size(token, markers.INDEX, 0)
    if trips is not None:
        assume(index < trips)
    return index
