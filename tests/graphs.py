"""Compiles graphs that are written with `roulade.ops`, with no frontend in between."""

import numpy as np

from roulade import pipeline
from roulade.backend import choose_executor
from roulade.cache import Builds
from roulade.codegen import make_target
from roulade.ir import Graph, Program, Symbol, Value, building
from roulade.ir.sizes import symbols
from roulade.scheduler import Choice
from roulade.schedules import template_for
from roulade_runtime.signature import Signature

T, B = Symbol("T").size, Symbol("B").size


def program_of(function, *inputs, typical=20):
    """Each input is an array, a shape of float32, or a `Value`."""
    graph = Graph([_input(x) for x in inputs])
    with building(graph):
        results = function(*graph.inputs)
    single = isinstance(results, Value)
    graph.outputs = [results] if single else list(results)
    names = [f"x{k}" for k in range(len(inputs))]
    places = list(range(len(graph.outputs)))
    result = 0 if single else {"kind": "tuple", "items": places}
    signature = Signature({name: k for k, name in enumerate(names)}, names, result)
    sizes = sorted(symbols(*(n for x in graph.inputs for n in x.shape)), key=str)
    return Program(
        graph, names, [f"y{k}" for k in places], signature, dict.fromkeys(sizes, typical)
    )


def compiled(function, *inputs, typical=20, **options):
    return built(program_of(function, *inputs, typical=typical), **options)


def built(program, executor="auto", target="cpu", knobs=None, weights=None):
    """`knobs` picks a schedule from a template, in place of the default."""
    machine = make_target(target, 2)
    tasks = pipeline.lower(program, weights, machine)
    templates = [template_for(task, machine) for task in tasks]
    choices = {t.task: Choice(knobs(t) if knobs else t.default()) for t in templates}
    runs_on = choose_executor(program, executor)
    return pipeline.build(program, choices, machine, runs_on, Builds(None))


def stateful(function, inputs, state, first, **options):
    """`function` takes the inputs and the state, and gives the results and the next state."""
    program = program_of(function, *inputs, *state)
    named, results = len(inputs), len(program.output_names) - len(state)
    del program.input_names[named:], program.output_names[results:]
    signature = program.signature
    signature.parameters = dict(list(signature.parameters.items())[:named])
    signature.result = {"kind": "tuple", "items": list(range(results))}
    given = symbols(*(n for x in program.graph.inputs[:named] for n in x.shape))
    program.sizes = {s: n for s, n in program.sizes.items() if s in given}
    program.state = first
    return built(program, **options)


def any_knobs(rng):
    def pick(template):
        while True:
            knobs = {name: int(rng.choice(values)) for name, values in template.space().items()}
            if template.valid(knobs):
                return knobs

    return pick


def any_knobs_where(seed, name, accepts):
    """Of a template that has this knob, only values that it `accepts`. `drawn` has them."""
    draw = any_knobs(np.random.default_rng(seed))

    def pick(template):
        while name in (knobs := draw(template)) and not accepts(knobs[name]):
            pass
        pick.drawn.append(knobs.get(name))
        return knobs

    pick.drawn = []
    return pick


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def close(actual, expected, tolerance=1e-4):
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            close(*pair, tolerance)
        return
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def _input(x):
    if isinstance(x, np.ndarray):
        return Value(x.shape, x.dtype.name)
    return x if isinstance(x, Value) else Value(x, "float32")
