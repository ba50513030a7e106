"""A library is built once, and never served stale."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from onnx import numpy_helper, parser

import roulade
from roulade import compiler
from roulade.backend import fingerprint, library
from roulade.cache import Builds, clear_builds, list_builds
from roulade.scheduler import Choice
from roulade.schedules import template_for

WEIGHT = np.random.default_rng(0).standard_normal((128, 128), "float32")
X = np.ones((2, 128), "float32")


def product(weight=WEIGHT, name="x", bias=1.0):
    model = parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g (float[N, 128] {name}) => (float[N, 128] y)'
        f"{{ p = MatMul({name}, w) y = Add(p, b) }}"
    )
    values = {"w": weight, "b": np.float32(bias)}
    model.graph.initializer.extend(numpy_helper.from_array(np.array(values[k]), k) for k in values)
    return model


@pytest.fixture
def built(monkeypatch):
    """Has an item for each library that has been generated."""
    calls, link = [], library.link
    monkeypatch.setattr(library, "link", lambda *args: calls.append(1) or link(*args))
    return calls


def test_an_unchanged_model_is_not_built_again(built):
    lstm, x = torch.nn.LSTM(4, 8).eval(), torch.randn(5, 1, 4)
    first, second = (roulade.compile(lstm, (x,)) for _ in range(2))
    assert len(built) == 1 and first.report == second.report
    torch.testing.assert_close(second(x), lstm(x))
    with torch.no_grad():
        lstm.bias_hh_l0[3] += 1
    torch.testing.assert_close(roulade.compile(lstm, (x,))(x), lstm(x))
    assert len(list_builds()) == len(clear_builds()) == 2 and not list_builds()


def test_nor_is_one_with_sizes_from_data(built):
    for _ in range(2):
        model = roulade.compile(lambda x: x[x > 0].softmax(0), (torch.ones(3),))
    assert len(built) == 1 and model(torch.tensor([1.0, -1, 1])).tolist() == [0.5, 0.5]


def test_whatever_changes_the_library_builds_it_again(built, monkeypatch):
    nudged = WEIGHT.copy()
    nudged[77, 5] += 1
    changes = [
        ({}, {}),
        ({"weight": nudged}, {}),
        ({"bias": 2.0}, {}),
        ({"name": "z"}, {}),
        ({}, {"shapes": {"x": (2, 128)}}),
        ({}, {"sizes": {"N": 50}}),
        ({}, {"weights": "float16"}),
        ({}, {"executor": "vm"}),
        ({}, {"threads": 37}),
        ({}, {"target": {"kind": "llvm"}}),
    ]
    for count, (parts, options) in enumerate(changes, 1):
        model = roulade.compile(product(**parts), **options)
        expected = X @ parts.get("weight", WEIGHT) + parts.get("bias", 1)
        np.testing.assert_allclose(model(X), expected, atol=0.05)
        assert len(built) == count, (parts, options)
    for change in (
        lambda: monkeypatch.setattr(fingerprint, "_OWN_SOURCE", []),
        lambda: monkeypatch.setattr(fingerprint.tvm, "__version__", "0"),
        lambda: monkeypatch.setenv("CC", "cc -g"),
    ):
        built.clear()
        change()
        roulade.compile(product())
        assert built


def test_records_change_the_code_or_only_the_report(built, monkeypatch, tmp_path):
    def recorded(threads=1, **measured):
        def choose(tasks, target, *_):
            knobs = {
                task: template_for(task, target).default() | {"threads": threads} for task in tasks
            }
            return {task: Choice(knobs[task], **measured) for task in tasks}

        monkeypatch.setattr(compiler, "choose_schedules", choose)
        return roulade.compile(product(), threads=2)

    recorded()
    model = recorded(source="transferred", latency=1.2345678901234567e-05, trials=12345)
    model.export(tmp_path / "net.so")
    assert len(built) == 1 and model.report.tasks[0].trials == 12345
    assert roulade.load(tmp_path / "net.so").report == model.report
    np.testing.assert_allclose(recorded(threads=2)(X), X @ WEIGHT + 1, atol=1e-4)
    assert len(built) == 2


def test_a_damaged_entry_is_replaced_and_harms_no_model(built, caplog):
    models = [roulade.compile(product()) for _ in range(2)]
    (entry,) = list_builds()
    whole = entry.path.read_bytes()
    for damaged in b"", whole[:5000], whole[:-30000] + bytes(4) + whole[-29996:]:
        assert damaged != whole
        list_builds()[0].path.write_bytes(damaged)
        models.append(roulade.compile(product()))
    assert len(built) == 4 and len(list_builds()) == 1 and "damaged" in caplog.text
    for model in models:
        np.testing.assert_allclose(model(X), X @ WEIGHT + 1, atol=1e-4)


def test_the_least_used_entries_make_room(monkeypatch, tmp_path):
    monkeypatch.setenv("ROULADE_CACHE_LIMIT", "1")
    builds, file = Builds(None), tmp_path / "library"
    file.write_bytes(bytes(300_000))
    for age, key in zip((30, 20, 10), "abc", strict=True):
        builds.keep(key, file)
        os.utime(next(builds.folder.glob(f"{key}-*")), (0, time.time() - age))
    (abandoned := builds.folder / "x.part").touch()
    os.utime(abandoned, (0, 0))
    assert builds.fetch("a", tmp_path / "copy")
    builds.keep("d", file)
    file.write_bytes(bytes(1_000_001))
    builds.keep("e", file)
    assert sorted(path.name[0] for path in builds.folder.iterdir()) == ["a", "c", "d"]


def test_writers_and_cleaners_never_show_half_an_entry(tmp_path):
    content = os.urandom(500_000)
    (tmp_path / "library").write_bytes(content)

    def work(k):
        builds, copy = Builds(None), tmp_path / str(k)
        builds.keep("key", tmp_path / "library")
        if k % 5 == 0:
            clear_builds()
        return builds.fetch("key", copy) and copy.read_bytes() == content, copy

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, range(60)))
    assert all(found == copy.exists() for found, copy in results)
    assert work(61)[0]


def test_a_cache_that_is_off_or_unusable_only_costs_time(built, monkeypatch, tmp_path, caplog):
    (tmp_path / "builds").touch()
    roulade.compile(product(), cache_dir=tmp_path)
    assert "cannot keep" in caplog.text
    monkeypatch.setenv("ROULADE_CACHE_LIMIT", "0")
    roulade.compile(product())
    assert not list_builds()
    monkeypatch.setenv("ROULADE_CACHE_LIMIT", "much")
    with pytest.raises(roulade.InputError, match="ROULADE_CACHE_LIMIT"):
        roulade.compile(product())
