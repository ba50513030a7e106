"""The C header of an exported library. backend/c/standalone.h defines what it declares."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from .destination import MARK, Destination, identifier
from .methods import FLUSH, MAIN, main_of
from .phases import names_of
from .settings import LONGEST_BY_DEFAULT, size_names

_VERBS = (
    *("create", "create_with", "clone", "error", "reset", "destroy"),
    *("seed", "get_state", "set_state", "save", "restore"),
)
LEVEL_VERB = "cpu_level"  # Only a library of several levels has it.

_TEMPLATE = """\
/* The C interface of {file}, {mark}.
 *
 * The library holds its weights. It needs {needs}.
 * It runs on {cpu}.
 * A context serves one call at a time. Different contexts may run at once, on different threads. */
#ifndef ROULADE_{name}_H
#define ROULADE_{name}_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* A context: working memory{state}. */
typedef struct roulade_{name}_context {name}_t;

/* Returns NULL if memory is short, or if this CPU lacks instructions that the library uses.
 * Then {name}_error(NULL) tells which. */
{name}_t *{name}_create(void);
{calls}
/* Why the context's last run failed, or "". The text lasts until the context is used again. */
const char *{name}_error({name}_t *context);

/* Puts the state back to its first values{stateless}. */
void {name}_reset({name}_t *context);
{more}
/* Frees a context. NULL is allowed. */
void {name}_destroy({name}_t *context);

#ifdef __cplusplus
}}
#endif

#endif
"""

_CALL = """
/* {purpose} Returns 0, or else a code that {name}_error explains.
 * A call that fails leaves the state as it was, and the outputs undefined.
 *
 * Tensors are dense, in row-major order, and aligned for their type. The caller allocates the
 * outputs, which may overlap the inputs but not each other. In a shape, // and % round down.
{notes}{table} */
int {name}_{verb}({parameters});
"""
_PURPOSES = {
    MAIN: "Runs the model.",
    FLUSH: "Ends the stream: gives the results that are still held back, and resets.\n *",
}

_MORE = """
/* What is left 0 has its default. */
typedef struct {{
  int threads;          /* At most so many, up to {threads}. By default, one a core. */
  bool flush_denormals; /* During a call, all its threads take denormal numbers for 0. */
  /* Takes all memory now. A call on one thread within the sizes below then makes no allocation,
   * lock or system call. A larger one allocates what it lacks. */
  bool reserve;
  int64_t longest_axis; /* Of those that data or state decides. The default is {longest}. */
{largest}}} {name}_options_t;

/* As {name}_create. */
{name}_t *{name}_create_with(const {name}_options_t *options);

/* An independent context with the same options and state, or NULL if memory is short. */
{name}_t *{name}_clone(const {name}_t *context);

/* Restarts the model's random numbers, if it draws any. */
void {name}_seed({name}_t *context, uint64_t seed);

/* Copy a tensor of the state out and in, dense. Each returns 0, or else a code.
 * Getting writes its extents to `shape`, and its elements to `data`; either may be NULL.
 * Setting keeps the extents if `shape` is NULL.
{tensors} */
int {name}_get_state({name}_t *context, const char *name, void *data, int64_t *shape);
int {name}_set_state({name}_t *context, const char *name, const void *data, const int64_t *shape);

/* Returns the bytes of a snapshot of all the state, and writes it if there is room. */
int64_t {name}_save({name}_t *context, void *to, int64_t room);

/* Goes on from a snapshot, which may be another context's. Returns 0, or else a code. */
int {name}_restore({name}_t *context, const void *from, int64_t bytes);
"""

_LEVELS = """
/* The level whose kernels run in this process, or NULL if none can. It is the best that the CPU has
 * and that the environment's ROULADE_MAX_LEVEL allows, of
 *   {levels}.
 * Below the best, creating the first context repacks the weights in memory, for all to share. */
const char *{name}_cpu_level(void);
"""

_OWNED = """\
 *
 * An output with a shape_ parameter is the exception, since data decides its size. It lies in the
 * context: the call writes its address and its extents. It lasts until the context is next run,
 * reset or destroyed, and may be an input of that run.
"""
_WRITTEN = """\
 *
 * An inout_ tensor is both read and written, and must overlap no other tensor.
"""


def c_sizes(description: dict[str, Any]) -> list[int]:
    """The sizes that NAME_run takes: those in the inputs' shapes, in the order that they occur."""
    extents = (n for spec in description["inputs"] for n in spec["shape"] if not isinstance(n, int))
    return list(dict.fromkeys(c_size(description, n["size"]) for n in extents))


def c_size(description: dict[str, Any], size: int) -> int:
    """C passes one number for the sizes that the model gives one name."""
    leader = description["sizes"][size]["follows"]
    return size if leader is None else leader


def written_inputs(description: dict[str, Any]) -> set[int]:
    return {spec["writes"] for spec in description["outputs"]} - {None}


def shape_text(spec: dict[str, Any]) -> str:
    return ", ".join(str(n) if isinstance(n, int) else n["text"] for n in spec["shape"])


def functions(description: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """The verb of each function that runs a method, and that method's number."""
    names = [method["name"] for method in description["methods"]]
    if (main := main_of(names)) is not None:
        yield "run", names.index(main)
    yield from ((name, number) for number, name in enumerate(names) if name != MAIN)


def verbs(description: dict[str, Any]) -> list[str]:
    return [*_VERBS, *[LEVEL_VERB] * bool(description["levels"]), *dict(functions(description))]


def header(to: Destination, description: dict[str, Any]) -> str:
    name, methods = to.name, description["methods"]
    levels = [_quoted(x["name"]) for x in description["levels"]]
    features = "\n *   ".join(textwrap.wrap(", ".join(description["features"]), 65))
    return _TEMPLATE.format(
        name=name,
        mark=MARK,
        file=_quoted(to.path.name),
        needs=_needs(to, description),
        cpu=f"{to.system}, on {description['architecture']} CPUs"
        + f" with {features}" * bool(features),
        state=", and the model's state" if description["state"] else "",
        stateless="" if description["state"] else ". This model has none",
        calls="".join(_call(name, verb, methods[k]) for verb, k in functions(description)),
        more=(_more(name, description) if description["format"] >= 3 else "")
        + _LEVELS.format(name=name, levels=", ".join(levels)) * bool(levels),
    )


def _needs(to: Destination, description: dict[str, Any]) -> str:
    if to.is_static:
        return "the C library" + "".join(f", -l{name}" for name in to.system_libraries)
    return "libc, libm and OpenMP" if description.get("openmp", True) else "the C library"


def _call(name: str, verb: str, method: dict[str, Any]) -> str:
    found = list(_parameters(method))
    parameters = dict(zip(_identifiers(x for _, x, _ in found), found, strict=True))
    width = max(map(len, parameters), default=0)
    declared = (f"{kind}{parameter}" for parameter, (kind, *_) in parameters.items())
    return _CALL.format(
        name=name,
        verb=verb,
        purpose=_PURPOSES.get(method["name"], f"Runs the method {method['name']}."),
        notes=_OWNED * any(spec["shape"] is None for spec in method["outputs"])
        + _WRITTEN * bool(written_inputs(method)),
        table=" *\n" + "".join(f" *   {p:{width}}  {c}\n" for p, (*_, c) in parameters.items()),
        parameters=",\n    ".join([f"\n    {name}_t *context", *declared]),
    )


def _more(name: str, description: dict[str, Any]) -> str:
    sizes, state = size_names(description), description["state"]
    fields = zip(_identifiers(f"max_{size}" for size in sizes), sizes, strict=True)
    shown = (
        state[k] | {"shape": [{"text": "?"} if n is None else n for n in state[k]["shape"]]}
        for k in names_of(state).values()
    )
    return _MORE.format(
        name=name,
        threads=description["threads"],
        longest=LONGEST_BY_DEFAULT,
        largest="".join(
            f"  int64_t {field}; /* The largest {_quoted(size)}; by default the typical. */\n"
            for field, size in fields
        ),
        tensors="".join(f" *   {_comment(spec)}\n" for spec in shown),
    )


def _identifiers(names: Iterable[str]) -> list[str]:
    """All different."""
    found: dict[str, None] = {}
    for wanted in map(identifier, names):
        name, number = wanted, 1
        while name in found:
            number += 1
            name = f"{wanted}_{number}"
        found[name] = None
    return list(found)


def _parameters(description: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """The type, name and comment of each. The prefixes keep clear of keywords and macros."""
    sizes, written = description["sizes"], written_inputs(description)
    for k in c_sizes(description):
        alike = [size for j, size in enumerate(sizes) if c_size(description, j) == k]
        high = min((size["high"] for size in alike if size["high"] is not None), default=None)
        low = max(size["low"] for size in alike)
        limits = f"from {low} " + ("up" if high is None else f"to {high}")
        yield "int64_t ", f"n_{sizes[k]['name']}", f"the size {_quoted(sizes[k]['name'])}, {limits}"
    for k, spec in enumerate(description["inputs"]):
        const, prefix = ("", "inout") if k in written else ("const ", "in")
        shown = spec | {"shape": [_as_passed(description, n) for n in spec["shape"]]}
        yield f"{const}{_c_type(spec)} *", f"{prefix}_{spec['name']}", _comment(shown)
    for spec in (spec for spec in description["outputs"] if spec["writes"] is None):
        name = spec["name"]
        if spec["shape"] is not None:
            yield f"{_c_type(spec)} *", f"out_{name}", _comment(spec)
            continue
        comment = f"{_quoted(name)}: {spec['dtype']} of rank {spec['rank']}, in the context"
        yield f"const {_c_type(spec)} **", f"out_{name}", comment
        yield "int64_t *", f"shape_{name}", f"room for its extents: int64 [{spec['rank']}]"


def _as_passed(description: dict[str, Any], extent: int | dict[str, Any]) -> int | dict[str, Any]:
    """An input's extent, in terms of the size that C passes."""
    if isinstance(extent, int):
        return extent
    sizes, own = description["sizes"], extent["size"]
    passed = sizes[c_size(description, own)]["name"]
    return {"text": extent["text"].replace(sizes[own]["name"], passed, 1)}


def _c_type(spec: dict[str, Any]) -> str:
    special = {"bool": "bool", "float16": "uint16_t", "float32": "float", "float64": "double"}
    return special.get(spec["dtype"], f"{spec['dtype']}_t")


def _comment(spec: dict[str, Any]) -> str:
    return f"{_quoted(spec['name'])}: {spec['dtype']} [{_quoted(shape_text(spec))[1:-1]}]"


def _quoted(name: str) -> str:
    """As JSON, and with nothing that ends a comment, starts one, or is a trigraph."""
    risky = r"(?<=\*)/|(?<=/)\*|(?<=\?)\?"
    return re.sub(risky, lambda found: f"\\u{ord(found[0]):04x}", json.dumps(name))
