"""Stores each weight once for several x86-64 levels, though each packs it in its own way.

The file has the first level's packing, which that level reads in place. Any other makes its own
from that when it is chosen, with c/repacking.h, and so runs the very kernels of a build for it
alone. A weight with many zeros is stored without them, and every level makes its format from that.
"""

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from ...ir import Value
from ...schedules.cpu.matmul.sparse import Sparse
from ...schedules.cpu.matmul.winograd import Winograd
from ...schedules.cpu.matmul.winograd_transforms import transforms
from ...simplify.halving import HALVES
from .allocation import Constants, Schedule, aligned, packed
from .moves import places_in, rules_for
from .statements import Address, Region, Repacking

_LONGEST_RUN = 255  # Its length is a byte.


class _Source(NamedTuple):
    """A weight's elements, as a schedule that only moves them has packed them."""

    address: str  # In C.
    data: np.ndarray
    schedule: Schedule | None


class LevelConstants(Constants):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.levels = 0
        self._stored: dict[
            Hashable, Address
        ] = {}  # By content, as a layout may mean another thing.
        self._sources: dict[Value, _Source] = {}

    def begin(self) -> None:
        self.levels += 1
        self.repacking, self._addresses = Repacking(), {}

    def write(self, pieces: Iterable[np.ndarray]) -> Address:
        content = _bytes(pieces)
        if (digest := xxhash.xxh3_128_digest(content.data)) not in self._stored:
            self._stored[digest] = super().write([content])
        return self._stored[digest]

    def _write_packed(self, x: Value, schedule: Schedule | None) -> Address:
        assert x.data is not None
        content = _bytes(packed(schedule, x.data))
        level, origin = self.repacking, HALVES.get(x, x)
        if xxhash.xxh3_128_digest(content.data) in self._stored:
            lines = []
        elif schedule and schedule[0].task.pattern:
            lines = self._from_nonzeros(x.data, schedule, content)
        elif origin in self._sources and self.levels > 1:
            lines = self._from(self._sources[origin], x.data, schedule, content)
        else:
            lines = []
        if lines:
            address = Address(Region.REPACKED, level.nbytes)
            level.lines += f"to = repacked + {level.nbytes};", *lines
            level.nbytes += aligned(content.nbytes)
            return address
        address, plain = self.write([content]), _untransformed(schedule)
        if address.base is Region.CONSTANTS and x is origin:
            skipped = 0 if plain is schedule else content.nbytes - _pack(plain, x.data).nbytes
            self._sources.setdefault(x, _Source(_in_c(address + skipped), x.data, plain))
        return address

    def _from(
        self, source: _Source, data: np.ndarray, schedule: Schedule | None, content: np.ndarray
    ) -> list[str]:
        """C that leaves `content` at `to`, or none if it must be stored, or had better be."""
        plain = _untransformed(schedule)
        stored, wanted = partial(_pack, source.schedule), partial(_pack, plain)
        places = places_in(stored, source.data, wanted, data)
        elements = stored(source.data).view(source.data.dtype)
        moved = np.append(elements.astype(data.dtype, copy=False), data.dtype.type(0))[places]
        skipped = content.nbytes - moved.nbytes
        if not np.array_equal(moved.view("uint8"), content[skipped:]):
            return []
        rules = rules_for(places, source.data.itemsize)
        if 2 * rules.nbytes > content.nbytes:
            return []
        table, widens = self._table(rules), int(source.data.dtype != data.dtype)
        lines = [f"move_weight(to + {skipped}, {source.address}, {table}, {len(rules)}, {widens});"]
        if schedule and plain is not schedule:
            template, knobs = schedule
            assert isinstance(template, Winograd)
            matrix, panels = transforms(knobs["winograd"]).weight, template.panels(knobs)
            sizes = f"{len(matrix) ** 2}, {panels}, {moved.size // panels // 9}"
            lines.append(f"transform_weight(to, {self._table(np.kron(matrix, matrix))}, {sizes});")
        return lines

    def _from_nonzeros(
        self, data: np.ndarray, schedule: Schedule, content: np.ndarray
    ) -> list[str]:
        (template, knobs), level, kept = schedule, self.repacking, data != 0
        if isinstance(template, Sparse) and knobs["sparse"]:
            form = ", ".join(
                f".{k} = {n}" for k, n in _form(template, knobs, data, content).items()
            )
            lines = [f"pack_sparse(to, scratch, (sparse_form){{{form}}});"]
        else:
            dense = np.where(kept, data, data.dtype.type(0))  # No sum can tell -0.0 from 0.0.
            source = _Source("scratch", dense, None)
            lines = self._from(source, dense, schedule, _pack(schedule, dense))
        if not lines:
            return []
        level.scratch_bytes = max(level.scratch_bytes, aligned(data.nbytes))
        table = self._table(np.concatenate([_bytes([data[kept]]), runs := _runs(kept.ravel())]))
        sizes = f"{np.count_nonzero(kept)}, {len(runs)}, {data.itemsize}"
        return [f"spread_nonzeros(scratch, {table}, {sizes});", *lines]

    def _table(self, array: np.ndarray) -> str:
        return _in_c(self.write([array]))


def _bytes(pieces: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(piece).view("uint8") for piece in pieces])


def _pack(schedule: Schedule | None, data: np.ndarray) -> np.ndarray:
    return _bytes(packed(schedule, data))


def _in_c(address: Address) -> str:
    assert address.base is Region.CONSTANTS
    return f"constants + {address.offset}"


def _untransformed(schedule: Schedule | None) -> Schedule | None:
    """Winograd's packing ends with that of a plain matmul."""
    if schedule and isinstance(schedule[0], Winograd) and schedule[1]["winograd"]:
        return schedule[0], schedule[1] | {"winograd": 0, "streams": 1}
    return schedule


def _runs(kept: np.ndarray) -> np.ndarray:
    """The lengths of runs of zeros and of others, in turn. Empty ones cut up those too long."""
    edges = np.flatnonzero(np.diff(kept, prepend=False))
    cuts, rests = np.divmod(np.diff(edges, prepend=0, append=len(kept)), _LONGEST_RUN)
    runs = np.repeat(np.full(len(cuts), _LONGEST_RUN, "uint8"), 2 * cuts + 1)
    lasts = np.cumsum(2 * cuts + 1) - 1
    runs[(np.arange(len(runs)) - np.repeat(lasts, 2 * cuts + 1)) % 2 == 1] = 0
    runs[lasts] = rests
    return runs


def _form(
    template: Sparse, knobs: Mapping[str, int], data: np.ndarray, content: np.ndarray
) -> dict[str, int]:
    """The fields of a `sparse_form`."""
    knobs, (places_at, weights_at) = dict(knobs), content[:16].view("int64")
    blocks, kc = template.blocks(knobs)
    return {name: knobs[name] for name in ("vectors", "together")} | {
        "k": data.size // data.shape[-1],
        "parts": template.task.parts,
        "columns": template.task.typical(template.columns),
        "itemsize": data.itemsize,
        "run": template.task.typical(template.run),
        "blocks": blocks,
        "kc": kc,
        "panels": template.panels(knobs),
        "lanes": template.lanes,
        "width": knobs["sparse"],
        "window": knobs["window"] * template.lanes,
        "height": template.height(knobs),
        "places_at": places_at,
        "weights_at": weights_at,
    }
