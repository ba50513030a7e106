"""What c/standalone.h must know of a model, to give C programs NAME_run and the rest."""

from typing import Any

from ..partition import Kernel
from ..runtime.elf import NAME_LIMIT
from ..runtime.header import c_sizes
from ..runtime.report import printable
from .host import HostProgram

_SIZE_LIMIT = 1 << 40  # Of a size that the model does not bound. No memory holds more.


def standalone(description: dict[str, Any], host: HostProgram) -> str:
    """C code."""
    tensors = host.inputs + host.results
    sizes, given = description["sizes"], c_sizes(description)
    parameters = [*(f"int64_t n{k}" for k in given), *(f"void *t{k}" for k in range(len(tensors)))]
    arguments = [f"n{k}" if k in given else str(size["low"]) for k, size in enumerate(sizes)]
    arguments += (f"(intptr_t)t{k}" for k in range(len(tensors)))
    rules = "".join(
        f"{{{_literal(size['name'])}, {size['low']}, "
        f"{_SIZE_LIMIT if size['high'] is None else min(size['high'], _SIZE_LIMIT)}}}, "
        for size in sizes
    )
    names = "".join(
        _literal(f"{kind} {spec['name']!r}") + ", "
        for kind in ("input", "output")
        for spec in description[f"{kind}s"]
    )
    sites = "".join(
        f"[{k}] = {_literal(_explanation(site))},\n"
        for k, (node, site) in enumerate(zip(host.sites, description["sites"], strict=True))
        if not isinstance(node.op, Kernel) or node.op.task.fallible
    )
    return f"""\
#define PUBLIC(verb) {"roulade_".ljust(NAME_LIMIT, "x")}_##verb
#define PARAMETERS {"".join(f", {parameter}" for parameter in parameters)}
#define ARGUMENTS {", ".join([*arguments, "0"])}
#define THREADS {description["threads"]}
static const struct {{ const char *name; int64_t low, high; }} size_rules[] = {{{rules}{{0}}}};
static const char *const tensor_names[] = {{{names}0}}, *const site_texts[] = {{{sites}0}};
#include "standalone.h"
"""


def _explanation(site: dict[str, Any]) -> str:
    return site.get("rule", "") + (f" (in {site['origin']})" if site["origin"] else "")


def _literal(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in printable(text).encode()) + '"'
