"""What c/standalone.h must know of a model, to give C programs NAME_run and the rest."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from ..ir import Node
from ..partition import Kernel
from ..runtime.elf import NAME_LIMIT
from ..runtime.header import c_size, c_sizes, written_inputs
from ..runtime.report import printable
from .host.statements import LIMIT


def standalone(description: dict[str, Any], sites: Sequence[Node]) -> str:
    """C code."""
    texts = (
        f"[{k}] = {literal(_explanation(site))}"
        for k, (node, site) in enumerate(zip(sites, description["sites"], strict=True))
        if not isinstance(node.op, Kernel) or node.op.task.fallible
    )
    sizes = (
        f"{{{literal(size['name'])}, {size['low']}, "
        f"{LIMIT if size['high'] is None else min(size['high'], LIMIT)}}}"
        for size in description["sizes"]
    )
    macros = {
        "PUBLIC(verb)": "roulade_".ljust(NAME_LIMIT, "x") + "_##verb",
        "THREADS": description["threads"],
        "SIZE_RULES": listed(sizes),
        "TENSOR_RULES": listed(_tensor_rules(description)),
        "SITE_TEXTS": listed(texts),
        **_run_macros(description),
    }
    return including("standalone.h", macros)


def including(header: str, macros: dict[str, Any]) -> str:
    return "".join(f"#define {n} {text}\n" for n, text in macros.items()) + f'#include "{header}"\n'


def listed(items: Iterable[str]) -> str:
    """Each ends with a comma. The header adds a spare one, since C has no empty arrays."""
    return "".join(f"{item}, " for item in items)


def literal(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in printable(text).encode()) + '"'


def _run_macros(description: dict[str, Any]) -> dict[str, Any]:
    """NAME_run's parameters, in the order of runtime/header.py, and where each goes."""
    inputs, outputs = len(description["inputs"]), description["outputs"]
    parameters = [f"int64_t n{k}" for k in c_sizes(description)]
    parameters += (f"void *t{k}" for k in range(inputs))
    arguments = [
        f"n{n}" if (n := c_size(description, k)) in c_sizes(description) else str(size["low"])
        for k, size in enumerate(description["sizes"])
    ]
    arguments += (f"(intptr_t)t{k}" for k in range(inputs))
    *firsts, extents = accumulate((spec["rank"] for spec in outputs), initial=0)
    owned = []
    for k, (spec, first) in enumerate(zip(outputs, firsts, strict=True), inputs):
        if spec["writes"] is not None:
            arguments.append("0")
        elif spec["shape"] is None:
            parameters += f"void *t{k}", f"int64_t *shape{k}"
            arguments.append("0")
            owned.append(f"{{{k}, {first}, t{k}, shape{k}}}")
        else:
            parameters.append(f"void *t{k}")
            arguments.append(f"(intptr_t)t{k}")
    return {
        "PARAMETERS": "".join(f", {parameter}" for parameter in parameters),
        "ARGUMENTS": listed(arguments),
        "RESULT_EXTENTS": extents,
        "OWNED_RESULTS": len(owned),
        "OWNED_PLACES": listed(owned),
    }


def _tensor_rules(description: dict[str, Any]) -> Iterator[str]:
    names = [literal(f"input {spec['name']!r}") for spec in description["inputs"]]
    written = written_inputs(description)
    for k, spec in enumerate(description["inputs"]):
        yield f"{{INPUT, {names[k]}, {len(spec['shape'])}, .written = {int(k in written)}}}"
    for spec in description["outputs"]:
        if spec["writes"] is not None:
            yield f"{{OVERWRITES, {names[spec['writes']]}, {spec['rank']}, {spec['writes']}}}"
        else:
            name = literal(f"output {spec['name']!r}")
            yield f"{{{'OWNED' if spec['shape'] is None else 'GIVEN'}, {name}, {spec['rank']}}}"


def _explanation(site: dict[str, Any]) -> str:
    return site.get("rule", "") + (f" (in {site['origin']})" if site["origin"] else "")
