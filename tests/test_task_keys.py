"""Which kernels are one task, and that a task's key stays what stored records have."""

import numpy as np
import pytest
from graphs import B, T, any_knobs, close, compiled, normal, program_of

from roulade import ops, pipeline
from roulade.codegen import make_target
from roulade.ir import Symbol, Value, emit
from roulade.ops.bits import bit_cast
from roulade.ops.contraction import Contract
from roulade.ops.expressions import Apply, Literal, Load
from roulade.ops.formulas import Formula
from roulade.ops.ordering import ArgSort
from roulade.ops.primitive import Primitive
from roulade.partition import forms, kernels, partition
from roulade.scheduler.format_1 import keys_in_format_1
from roulade.schedules import specialized, template_for

WEIGHT = normal(32, 48)


def task_of(function, *inputs):
    (task,) = partition(program_of(function, *inputs))
    return task


def dense(x):
    return ops.matmul(x, ops.constant(WEIGHT))


def formula(number):
    tree = Apply("float32", "mul", (Load("float32", 0), Literal("float32", number)))
    return lambda x: emit(Formula((), tree), [x])[0]


ONE_TASK = {
    "a scalar": ((lambda x: x * 2 + 2, (9,)), (lambda x: x * 3 + np.nan, (9,))),
    "the sign of zero": ((lambda x: x * 0.0, (9,)), (lambda x: x * -0.0, (9,))),
    "a literal in a formula": ((formula("2.0"), ()), (formula("3.0"), ())),
    "the start of a range": (
        (lambda x: x + ops.arange(T, 0, "float32"), (T,)),
        (lambda x: x + ops.arange(T, 4, "float32"), (T,)),
    ),
    "another row": (
        (lambda x: dense(ops.select(x, 0, 0)), (2, 5, 32)),
        (lambda x: dense(ops.select(x, 0, 1)), (2, 5, 32)),
    ),
    "a part and a whole": ((dense, (5, 32)), (lambda x: dense(ops.select(x, 0, 2)), (3, 5, 32))),
    "a symbolic start": (
        (lambda x: dense(ops.select(x, 0, 0)), (3, T, 32)),
        (lambda x: dense(ops.select(x, 0, -1)), (B, T, 32)),
    ),
}
TWO_TASKS = {
    "strides": ((dense, (5, 32)), (lambda x: dense(ops.narrow(x, 1, 0, 32)), (5, 64))),
    "dtypes": ((lambda x: x + 1, (9,)), (lambda x: x + 1, Value((9,), "float64"))),
    "functions": ((lambda x: x + 1, (9,)), (lambda x: x * 2, (9,))),
    "a scalar and an operand": ((lambda x: x + 1, (9,)), (lambda x, y: x + y, (9,), (1,))),
    "one operand and two": ((lambda x: x * x, (9,)), (lambda x, y: x * y, (9,), (9,))),
    "a weight and an operand": ((dense, (5, 32)), (ops.matmul, (5, 32), (32, 48))),
    "one size and two": ((ops.exp, (T, T)), (ops.exp, (T, B))),
    "parts of a result": (
        (lambda x: (lambda a, b, c: a * b + c)(*ops.split(dense(x), 1, 3)), (5, 32)),
        (lambda x: (lambda a, b, c: a * c + b)(*ops.split(dense(x), 1, 3)), (5, 32)),
    ),
}


@pytest.mark.parametrize("case", ONE_TASK)
def test_kernels_that_are_one_task_are_still_built_apart(case):
    a, b = (task_of(*program) for program in ONE_TASK[case])
    assert a.key == b.key and a.digest != b.digest


@pytest.mark.parametrize("case", TWO_TASKS)
def test_kernels_that_are_two_tasks(case):
    a, b = (task_of(*program) for program in TWO_TASKS[case])
    assert a.key != b.key and a.digest != b.digest


def test_the_names_of_sizes_do_not_matter():
    assert task_of(ops.exp, (T, 3, B)).key == task_of(ops.exp, (B, 3, T)).key


def test_a_size_that_may_be_zero_keeps_its_task_unless_the_kernel_then_runs():
    length = Symbol("T", 0).size
    assert task_of(dense, (length, 32)).digest == task_of(dense, (T, 32)).digest
    assert task_of(ops.sum_of, (length,)).key != task_of(ops.sum_of, (T,)).key


def test_the_version_of_the_code_generator_is_in_the_key(monkeypatch):
    before = task_of(dense, (5, 32)).key
    monkeypatch.setattr(kernels, "GENERATOR", kernels.GENERATOR + 1)
    assert task_of(dense, (5, 32)).key != before


def test_every_primitive_has_a_tag_of_its_own():
    def leaves(kind):
        return [x for sub in kind.__subclasses__() for x in leaves(sub)] or [kind]

    also_bases = {Contract, ArgSort}
    tagged = {x for x in forms.TAGS if issubclass(x, Primitive)}
    assert set(leaves(Primitive)) | also_bases == tagged
    assert len(set(forms.TAGS.values())) == len(forms.TAGS)


@pytest.mark.parametrize(
    "knobs", [None, any_knobs(np.random.default_rng(0))], ids=["default", "any"]
)
def test_each_specialization_computes_with_its_own_values(knobs):
    weights = [normal(32, 48, seed=k) for k in range(3)]

    def function(x):
        return [
            ops.matmul(ops.select(x, 0, k), ops.constant(weights[k])) * (k + 2) for k in range(3)
        ]

    model, x = compiled(function, (3, T, 32), knobs=knobs), normal(3, 7, 32)
    close(model(x), [x[k] @ weights[k] * (k + 2) for k in range(3)])
    (task,) = model.report.tasks
    assert task.weight == 3 and [kernel.task for kernel in model.report.kernels] == [task.key] * 3


def test_the_build_cache_tells_specializations_apart():
    x = normal(2, 9)
    for row, scale in (0, 2), (1, 2), (1, 3):
        model = compiled(lambda x: ops.select(x, 0, row) * scale, x)  # noqa: B023
        close(model(x), x[row] * scale)


def test_a_specialization_keeps_its_own_default_until_the_task_is_tuned():
    weight, target = ops.constant(normal(64, 256)), make_target("x86-64-v4", 1)

    def step(x, scale):
        return ops.tanh(ops.matmul(x, weight) * scale)

    def function(x):
        def body(carried, rows):
            return [step(ops.narrow(carried[0], 1, 0, 64), 2)], []

        return ops.scan(body, [step(x, 3)], [], 10)[0]

    (task,) = pipeline.lower(program_of(function, (1, 64)))
    assert task.looped and task.weight == 11
    default = template_for(task, target).default()
    (_, inside), (other, outside) = specialized(task, default, target)
    assert inside == default != outside == other.default()
    tuned = default | {"unroll": 2}
    assert [knobs for _, knobs in specialized(task, tuned, target)] == [tuned] * 2


def lookups(x, ids):
    rows = ops.take(x, ids + ops.arange(4, 1))
    return bit_cast(ops.concat([rows, ops.flip(rows, 1)], 1), "int32")


def pooled(x):
    return ops.max_of(ops.reshape(ops.slice_axis(x, 0, 1, None, 2), (-1, 2, 3)), 1) * 0.1


STORED_KEYS = [
    (
        lookups,
        [(T, 6), Value((4,), "int64")],
        [
            ("50287aa4a9e5826c0a30", "3476bbce843587aead0d"),
            ("2da521221f4eebd7c3c2", "384093b07cb6d1d35668"),
        ],
    ),
    (pooled, [(T, 6)], [("f74b215bc9831133e88b", "cf8f0bde3f345f27b4c0")]),
    (
        lambda x: ops.sort(x, 1, True)[1],
        [(B, T)],
        [
            ("4cf1b866be1119ef9aa2", "07bfcafc11d7722dafd2"),
            ("c204f6534519aee06628", "17df0247510334ee8b29"),
        ],
    ),
    (formula("0.5"), [()], [("8c61042dbf9f2163e3a6", "1b4e5c946c03a98efdaa")]),
]


@pytest.mark.parametrize(("function", "inputs", "keys"), STORED_KEYS)
def test_keys_are_those_that_records_have(function, inputs, keys):
    """In formats 1 and 2. The first are as the release that wrote that format gave them."""
    tasks = partition(program_of(function, *inputs))
    assert [(keys_in_format_1(task)[0], task.key) for task in tasks] == keys
