"""The C header of an exported library. backend/c/standalone.h defines what it declares."""

import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .elf import NAME_LIMIT

MARK = "written by Roulade"
SUFFIXES = ("_create", "_run", "_error", "_reset", "_destroy")

# The names for which the C library already has NAME_t or NAME_create, or which C reserves.
_TAKEN = re.compile(
    r"[\d_].*|u?int(_least|_fast)?(\d+|ptr|max)|b?float(16|32|64)?|(u_int|char)\d+|s?size|ptrdiff"
    r"|w(char|int|ctype|ctrans)|l{0,2}div|(fs)?blk(cnt|size)|[gpu]?id|l?off(64)?|ino(64)?|fpos(64)?"
    r"|[cd]addr|s?useconds|(u_)?quad|(cpu_|sig)set|pthread(_[a-z]+)?|clock(id)?|timer?|timerfd|dev"
    r"|double|key|mode|nlink|locale|mbstate|max_align|nullptr|register|error|regex|glob|sem|stack"
    r"|speed|cc|epoll|memfd|thrd|mtx|cnd|tss|[um]context|siginfo|socklen|fenv|iconv|rlim|svc|clnt"
)

_TEMPLATE = """\
/* The C interface of {file}, {mark}.
 *
 * The library holds its weights. It needs libc, libm and OpenMP.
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

/* Runs the model. Returns 0, or else a code that {name}_error explains.
 * A call that fails leaves the state as it was, and the outputs undefined.
 *
 * Tensors are dense, in row-major order, and aligned for their type. The caller allocates the
 * outputs, which may overlap the inputs but not each other. In a shape, // and % round down.
{table} */
int {name}_run({parameters});

/* Why the context's last run failed, or "". The text lasts until the context is used again. */
const char *{name}_error({name}_t *context);

/* Puts the state back to its first values{stateless}. */
void {name}_reset({name}_t *context);

/* Frees a context. NULL is allowed. */
void {name}_destroy({name}_t *context);

#ifdef __cplusplus
}}
#endif

#endif
"""


def header_path(library: Path) -> Path:
    return library.with_name(f"{_stem(library)}.h")


def c_name(library: Path) -> str:
    """NAME, as in NAME_run: the file's own, as far as C allows."""
    name = _identifier(_stem(library))
    return (f"model_{name}" if _TAKEN.fullmatch(name) else name)[:NAME_LIMIT]


def c_sizes(description: dict[str, Any]) -> list[int]:
    """The sizes that NAME_run takes: those in the inputs' shapes, in the order that they occur."""
    extents = (n for spec in description["inputs"] for n in spec["shape"])
    return list(dict.fromkeys(n["size"] for n in extents if not isinstance(n, int)))


def header(library: Path, description: dict[str, Any]) -> str:
    name, parameters = c_name(library), dict[str, tuple[str, str]]()
    for kind, wanted, comment in _parameters(description):
        parameter, number = _identifier(wanted), 1
        while parameter in parameters:
            number += 1
            parameter = f"{_identifier(wanted)}_{number}"
        parameters[parameter] = kind, comment
    width = max(map(len, parameters), default=0)
    declared = (f"{kind}{parameter}" for parameter, (kind, _) in parameters.items())
    features = "\n *   ".join(textwrap.wrap(", ".join(description["features"]), 65))
    return _TEMPLATE.format(
        name=name,
        mark=MARK,
        file=_quoted(library.name),
        cpu=f"{description['architecture']} CPUs" + f" with {features}" * bool(features),
        state=", and the model's state" if description["state"] else "",
        stateless="" if description["state"] else ". This model has none",
        table=" *\n" + "".join(f" *   {p:{width}}  {c}\n" for p, (_, c) in parameters.items()),
        parameters=",\n    ".join([f"\n    {name}_t *context", *declared]),
    )


def _parameters(description: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """The type, name and comment of each. The prefixes keep clear of keywords and macros."""
    for size in (description["sizes"][k] for k in c_sizes(description)):
        limits = f"from {size['low']} " + ("up" if size["high"] is None else f"to {size['high']}")
        yield "int64_t ", f"n_{size['name']}", f"the size {_quoted(size['name'])}, {limits}"
    for prefix, const in ("in", "const "), ("out", ""):
        for spec in description[f"{prefix}puts"]:
            dtype = spec["dtype"]
            special = {"float16": "uint16_t", "float32": "float", "float64": "double"}
            kind = special.get(dtype, dtype if dtype == "bool" else f"{dtype}_t")
            shape = ", ".join(str(n) if isinstance(n, int) else n["text"] for n in spec["shape"])
            comment = f"{_quoted(spec['name'])}: {dtype} [{_quoted(shape)[1:-1]}]"
            yield f"{const}{kind} *", f"{prefix}_{spec['name']}", comment


def _stem(library: Path) -> str:
    return re.sub(r"(?<=.)\.so(\.\d+)*$", "", library.name)


def _identifier(name: str) -> str:
    ascii_only = re.sub(r"[^\0-\x7f]", lambda found: f"u{ord(found[0]):04x}", name)
    return re.sub(r"\W", "_", ascii_only)


def _quoted(name: str) -> str:
    """As JSON, and with nothing that ends a comment, starts one, or is a trigraph."""
    risky = r"(?<=\*)/|(?<=/)\*|(?<=\?)\?"
    return re.sub(risky, lambda found: f"\\u{ord(found[0]):04x}", json.dumps(name))
