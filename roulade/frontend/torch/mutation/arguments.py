"""What a call leaves in the containers and objects that it was given."""

from typing import Any

from torch import Tensor

from roulade_runtime.objects import attributes_of, items_of
from roulade_runtime.signature import Found, Signature, Tree

from ...source import Call
from ..nesting import Leaves

_IMMUTABLE = (bool, int, float, str, type(None), tuple)


class Updates:
    """Is made before the call, and asked after it."""

    def __init__(self, signature: Signature, call: Call) -> None:
        self.found: Found = {}
        self.inputs = signature.bind(*call, self.found)
        constants = {id(x) for x in signature.classes.values()}
        self.mutable = {
            id(x): (path, x, items_of(x), attributes_of(x))
            for path, x in reversed(self.found.items())
            if not isinstance(x, (*_IMMUTABLE, Tensor)) and id(x) not in constants
        }
        self.replaced: dict[int, int] = {}  # From a result's place to that of the input it ousts.
        self.changes_form = False  # Whether the same objects, passed again, need another program.
        self.counters: list[str] = []

    def any(self) -> bool:
        return any(
            _differ(items, items_of(x)) or _differ(attributes, attributes_of(x))
            for _, x, items, attributes in self.mutable.values()
        )

    def references(self, tensors: bool = False) -> dict[int, Tree]:
        return {
            id(x): {"kind": "argument", "at": path}
            for path, x in self.found.items()
            if id(x) in self.mutable or (tensors and isinstance(x, Tensor))
        }

    def describe(self, leaves: Leaves) -> list[dict[str, Any]]:
        leaves.known, updates = self.references(tensors=True), []
        for path, x, items, attributes in reversed(self.mutable.values()):
            update: dict[str, Any] = {"at": path}
            if _differ(items, now := items_of(x)):
                trees = [self._item(leaves, path, key, items, new) for key, new in now.items()]
                update |= {"keys": list(now), "items": trees}
                self.changes_form |= items.keys() != now.keys()
            now = attributes_of(x)
            changed = [k for k in now if k not in attributes or not _same(attributes[k], now[k])]
            trees = [self._item(leaves, path, name, attributes, now[name]) for name in changed]
            removed = [name for name in attributes if name not in now]
            self.changes_form |= attributes.keys() != now.keys()
            if changed or removed or "items" in update:
                named = dict(zip(changed, trees, strict=True))
                updates.append(update | {"attributes": named, "removed": removed})
        return updates

    def _item(self, leaves: Leaves, path: str, key: Any, before: dict[Any, Any], new: Any) -> Tree:
        tree = leaves.describe(new, f"{path}.{key}".replace("'", ""), is_attribute=True)
        if key in before:
            self._compare(before[key], new, tree, f"{path}.{key}")
        return tree

    def _compare(self, old: Any, new: Any, tree: Tree, path: str) -> None:
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            self.changes_form |= (old.dtype, old.ndim) != (new.dtype, new.ndim)
            if isinstance(tree, int):
                self.replaced[tree] = next(k for k, x in enumerate(self.inputs) if x is old)
        elif isinstance(old, tuple | list) and isinstance(tree, dict) and "items" in tree:
            self.changes_form |= type(old) is not type(new) or len(old) != len(new)
            for k, parts in enumerate(
                zip(old, items_of(new).values(), tree["items"], strict=False)
            ):
                self._compare(*parts, f"{path}[{k}]")
        elif not _same(old, new):
            self.changes_form = True
            self.counters += [path] * (type(old) is type(new) and type(old) in (int, float))


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _differ(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return list(a) != list(b) or not all(map(_same, a.values(), b.values()))
