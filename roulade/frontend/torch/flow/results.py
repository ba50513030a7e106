"""The lists that outlast the call, in its result or in the model, once they hold runs."""

from contextlib import suppress
from itertools import count
from typing import Any

from torch import Tensor, nn

from roulade_runtime.signature import Tree

from ..mutation.holders import Elements, Fields, holders_of
from ..nesting import Leaves, Rows
from .forms import Array, Fixed, Form, Number, Record, Stretch
from .refusals import Conflict, Refusal
from .regions import table_of
from .runs import Run, Table, has_runs, length_of
from .sequences import whole
from .session import absence, current
from .snapshots import is_transparent
from .symbols import SYMBOLIC
from .values import kind_of


class _Unkept:
    """The length of a run that an earlier call left in the model."""

    def __getattr__(self, name: str) -> Any:
        raise Refusal("a list is read whose length an earlier call chose: keep it as a tensor")

    __radd__ = __gt__ = __getattr__


UNKEPT = Run.__new__(Run)
vars(UNKEPT).update(count=_Unkept(), ends={}, wanted=set(), whole=None, line=None)


def finished(result: Any, arguments: Any, model: Any) -> Any:
    """A run of a fixed length gives way to its items, and one in the result to `Rows`."""
    session = current()
    if session.attempt.result is None:
        session.attempt.result = _outline(result)
    result = _conformed(result, session.attempt.result)
    if not session.has_runs and not session.optional:
        return result
    seen: dict[int, Any] = {}
    result = _without_runs(result, seen, _returned)
    _without_runs(arguments, seen, lambda run: whole([run], "it grows an argument"))
    _without_runs(model, seen, lambda run: [UNKEPT])
    return result


def _outline(x: Any) -> Any:
    """Which numbers in the result are symbolic, and which lists are so in length."""
    if isinstance(x, SYMBOLIC):
        return Number(kind_of(x))
    if has_runs(x) and not isinstance(length_of(x), int):
        with suppress(Conflict):
            return Table(table_of(x).form, [])
    return {key: _outline(item) for key, item in _parts(x).items()}


def _conformed(x: Any, outline: Any) -> Any:
    """At other sizes they may be constants. One library serves all only if they come out alike."""
    if isinstance(outline, Number):
        return outline.flatten(x)[0] if type(x) in (bool, int, float) else x
    if isinstance(outline, Table) and type(x) in (list, tuple):
        form = outline.form
        is_plain = all(isinstance(n, int | None) for spec in form.specs() for n in spec.shape)
        with suppress(Conflict):
            table = table_of(x, form=form if is_plain else None)
            return type(x)([Rows(table.columns, _rows(table.form))])
    parts = _parts(x)
    if not isinstance(outline, dict) or parts.keys() != outline.keys():
        return x
    new = {key: _conformed(item, outline[key]) for key, item in parts.items()}
    if all(new[key] is item for key, item in parts.items()):
        return x
    return new if type(x) is dict else type(x)(new.values())


def _parts(x: Any) -> dict[Any, Any]:
    return x if type(x) is dict else dict(enumerate(x)) if type(x) in (list, tuple) else {}


def _without_runs(x: Any, seen: dict[int, Any], replace: Any) -> Any:
    if not isinstance(absence(x), bool):
        raise Refusal("whether a result or an attribute is None depends on data")
    if (
        id(x) in seen
        or not is_transparent(x)
        or (isinstance(x, nn.Module) and replace is _returned)
    ):
        return seen.get(id(x), (x, x))[1]
    seen[id(x)] = x, x
    cells = getattr(x, "__closure__", None) or ()
    for holder in [*holders_of(x, ""), *(next(holders_of(cell, "")) for cell in cells)]:
        contents = {k: _without_runs(item, seen, replace) for k, item in holder.contents.items()}
        if isinstance(holder, Elements | Fields) and has_runs(x):
            contents = dict(enumerate(_spliced(contents.values(), replace)))
        if list(map(id, contents.values())) == list(map(id, holder.contents.values())):
            continue
        if isinstance(holder, Fields):
            seen[id(x)] = x, holder.rebuilt(contents)
        else:
            holder.write(contents)
    return seen[id(x)][1]


def _spliced(items: Any, replace: Any) -> list[Any]:
    found: list[Any] = []
    for item in items:
        if type(item) is not Run:
            found.append(item)
        elif isinstance(item.count, int):
            found += whole([item])
        elif not (found and found[-1] is UNKEPT):
            found += replace(item)
    return found


def _returned(run: Run) -> list[Any]:
    table = run.pack()
    return [Rows(table.columns, _rows(table.form))]


def _rows(form: Form) -> dict[str, Any]:
    return {
        "ragged": [next(iter(spec.ragged), None) for spec in form.specs()],
        "row": _tree(form, count()),
    }


def _tree(form: Form, places: Any) -> Tree:
    """In terms of the places of one item's tensors."""
    if isinstance(form, Array | Number):
        return next(places)
    if isinstance(form, Fixed) and not isinstance(form.value, Tensor):
        leaves = Leaves()
        if isinstance(tree := leaves.describe(form.value, "an item"), dict) and not leaves.tensors:
            return tree
    if isinstance(form, Record) and type(form.model) in (tuple, list, dict):
        tree = {"kind": type(form.model).__name__, "items": [_tree(x, places) for x in form.parts]}
        return tree | ({"keys": form.keys[0]} if isinstance(form.model, dict) else {})
    if isinstance(form, Stretch) and not form.first and not form.last:
        rows = {"kind": "rows", "items": [next(places) for _ in form.specs()], **_rows(form.item)}
        return {"kind": "tuple" if form.kind is tuple else "list", "items": [rows]}
    raise Refusal("the items of a returned list must be tensors and numbers, or plain containers")
