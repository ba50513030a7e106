"""What c/standalone.h must know of a model, to give C programs NAME_run and the rest."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import xxhash

from roulade_runtime.header import c_size, c_sizes, functions, written_inputs
from roulade_runtime.phases import names_of, phase_with, phases_of
from roulade_runtime.report import printable
from roulade_runtime.seeds import GENERATOR_STATE
from roulade_runtime.settings import LONGEST_BY_DEFAULT, leading_name, size_names

from ..ir import Node
from ..linker.linking import PLACEHOLDER
from ..partition import Kernel
from .host import by_level
from .host.statements import LIMIT


def standalone(description: dict[str, Any], sites: Sequence[Node]) -> str:
    """C code."""
    texts = (
        f"[{k}] = {literal(_explanation(site))}"
        for k, (node, site) in enumerate(zip(sites, description["sites"], strict=True))
        if not isinstance(node.op, Kernel) or node.op.task.fallible
    )
    methods, state = description["methods"], description["state"]
    phase, held = phases_of(state)
    types = json.dumps([(x["name"], x["dtype"], x["shape"]) for x in state])
    macros = {
        "PUBLIC(verb)": f"{PLACEHOLDER}_##verb",
        "THREADS": by_level([x["threads"] for x in description["levels"] or [description]]),
        "METHOD_RULES": listed(map(_method_rule, methods)),
        "RESULT_EXTENTS": max(sum(x["rank"] for x in method["outputs"]) for method in methods),
        "NAMED_SIZES": len(size_names(description)),
        "LARGEST": listed(_largest(description)),
        "SITE_TEXTS": listed(texts),
        "STATE_TEXTS": listed(literal(f"the state {x['name']!r}") for x in state),
        "STATE_RULES": listed(_state_rule(k, x, held) for k, x in enumerate(state)),
        "STATE_DIGEST": f"{xxhash.xxh3_64_intdigest(types.encode()) >> 1}LL",
        "PHASE": -1 if phase is None else phase,
        "PHASES": len(held),
        "GENERATOR": names_of(state).get(GENERATOR_STATE, -1),
    }
    calls = (_function(verb, k, methods[k]) for verb, k in functions(description))
    if description["architecture"] == "wasm32":  # JavaScript gives a method's number.
        return including("standalone.h", macros) + including("wasm.h", {})
    return including("standalone.h", macros) + "".join(calls)


def including(header: str, macros: dict[str, Any]) -> str:
    return "".join(f"#define {n} {text}\n" for n, text in macros.items()) + f'#include "{header}"\n'


def listed(items: Iterable[str]) -> str:
    """Each ends with a comma. The header adds a spare one, since C has no empty arrays."""
    return "".join(f"{item}, " for item in items)


def literal(text: str) -> str:
    return _exact(printable(text))


def _exact(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode(errors="replace")) + '"'


def _method_rule(method: dict[str, Any]) -> str:
    sizes = (f"{{{literal(x['name'])}, {x['low']}, {_high(x)}}}" for x in method["sizes"])
    owns = int(any(spec["shape"] is None for spec in method["outputs"]))
    return (
        f"{{(const size_rule[]){{{listed(sizes)}{{0}}}}, "
        f"(const tensor_rule[]){{{listed(_tensor_rules(method))}{{0}}}}, {owns}}}"
    )


def _high(size: dict[str, Any]) -> int:
    return LIMIT if size["high"] is None else min(size["high"], LIMIT)


def _largest(description: dict[str, Any]) -> Iterator[str]:
    """`Settings.largest`, from the options that C is given."""
    names = size_names(description)
    yield f"asked[0] > 0 ? asked[0] : {LONGEST_BY_DEFAULT}"
    for sizes in (method["sizes"] for method in description["methods"]):
        for x in sizes:
            asked = f"asked[{1 + names.index(leading_name(sizes, x))}]"
            yield f"most({x['low']}, least({asked} ?: {x['typical']}, {_high(x)}))"


def _state_rule(place: int, spec: dict[str, Any], held: list[set[int]]) -> str:
    name = "NULL" if spec["name"].startswith("#") else _exact(spec["name"])
    fixed = listed(str(-1 if n is None else n) for n in spec["shape"])
    enters = "NULL"
    if name != "NULL" and any(place not in tensors for tensors in held):
        phases = (str(phase_with(held, now, place)) for now in range(len(held)))
        enters = f"(const int[]){{{listed(phases)}}}"
    return f"{{{name}, (const int64_t[]){{{fixed}0}}, {enters}}}"


def _function(verb: str, number: int, description: dict[str, Any]) -> str:
    """The function that runs a method. Its parameters are in the order of the C header."""
    inputs, outputs = len(description["inputs"]), description["outputs"]
    parameters = [f"int64_t n{k}" for k in c_sizes(description)]
    parameters += (f"void *t{k}" for k in range(inputs))
    arguments = [
        f"n{n}" if (n := c_size(description, k)) in c_sizes(description) else str(size["low"])
        for k, size in enumerate(description["sizes"])
    ]
    arguments += (f"(uintptr_t)t{k}" for k in range(inputs))
    *firsts, _ = accumulate((spec["rank"] for spec in outputs), initial=0)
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
            arguments.append(f"(uintptr_t)t{k}")
    return (
        f"int {PLACEHOLDER}_{verb}({', '.join(['handle *h', *parameters])}) {{\n"
        f"  int64_t arguments[] = {{{number}, {listed(arguments)}}};\n"
        f"  return call_method(h, arguments, (owned_place[]){{{listed(owned)}{{-1}}}});\n}}\n"
    )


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
