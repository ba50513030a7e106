"""A checksum covers all of a library that decides what it does."""

import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from c_programs import needs, run
from damage import X, compiled, flip, unnoticed, weights_in

import roulade
from roulade.cli import main
from roulade_runtime import binary, native

pytestmark = needs("readelf", "strip")

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def model():
    return compiled()


@pytest.fixture
def path(model, tmp_path):
    model.export(tmp_path / "net.so")
    return tmp_path / "net.so"


def test_a_flipped_bit_is_noticed_in_all_that_is_loaded(path):
    table = run(path.parent, "readelf", "-SW", path)
    rows = re.findall(r"\] \S+ +(?!NOBITS)\w+ +\w{16} (\w+) (\w+) \w\w +W?A", table)
    spans = [(int(offset, 16), int(size, 16)) for offset, size in rows]
    places = [k for at, size in spans for k in (*range(at, at + size, 29), at + size - 1)]
    assert len(spans) > 15 and not unnoticed(path, places)


def test_damaged_headers_are_noticed_or_harmless(model, path):
    """In one process, which any harm would end."""
    size, passed = path.stat().st_size, []
    places = *range(64 + 56 * 13), *range(size - 64 * 34, size, 5)
    for place in unnoticed(path, places):
        data = bytearray(path.read_bytes())
        data[place] ^= 1 << place % 7
        passed.append(path.with_name(f"{place}.so"))
        passed[-1].write_bytes(data)
    script = f"""import sys, numpy as np, roulade_runtime
for path in sys.argv[1:]:
    assert roulade_runtime.load(path)(np.ones((1, 8), "f")).tolist() == {model(X).tolist()}"""
    run(path.parent, sys.executable, "-c", script, *passed)


def test_it_survives_stripping_renaming_and_pickling(model, path):
    run(path.parent, "strip", path)
    loaded = pickle.loads(pickle.dumps(roulade.load(path, verify=True)))
    loaded.export(other := path.with_name("another_name.so"))
    np.testing.assert_array_equal(roulade.load(other, verify=True)(X), model(X))


def test_no_code_of_a_damaged_library_runs(path, monkeypatch):
    flip(path, weights_in(path))
    monkeypatch.delattr(native, "open_native")
    with pytest.raises(roulade.ModelError, match=r"net\.so.*checksum does not match"):
        roulade.load(path, verify=True)


def test_a_plain_load_does_not_read_the_weights(path, monkeypatch):
    read, read_at, weights = [], binary._read_at, weights_in(path)
    monkeypatch.setattr(binary, "_read_at", lambda *x: read.append(x[1:]) or read_at(*x))
    for verify in False, True:
        roulade.load(path, verify=verify)
        assert any(start <= weights < start + size for start, size in read) == verify


def test_damage_gets_no_checksum_of_its_own(path):
    flip(path, weights_in(path))
    loaded, before = roulade.load(path), set(path.parent.iterdir())
    for damaged in loaded, pickle.loads(pickle.dumps(loaded)):
        with pytest.raises(roulade.ModelError, match=r"again\.so.*damaged"):
            damaged.export(path.with_name("again.so"))
    assert set(path.parent.iterdir()) == before


@pytest.mark.parametrize("key", [b"checksum", b"report", b"signature", b"threads"])
def test_a_plain_load_of_a_damaged_description(path, key):
    flip(path, path.read_bytes().index(b'"%s":' % key) + 1)
    with pytest.raises(roulade.ModelError, match="description is damaged"):
        roulade.load(path)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_an_older_library_says_that_it_has_none(number, tmp_path):
    roulade.load(STORED / f"format-{number}-graph.so").export(tmp_path / "old.so")
    with pytest.raises(roulade.ModelError, match=f"no checksum.*format {number}"):
        roulade.load(tmp_path / "old.so", verify=True)


def test_the_command(path, capsys):
    script = "import sys, roulade.cli; sys.modules['tvm'] = None; sys.exit(roulade.cli.main())"
    facts = json.loads(run(path.parent, sys.executable, "-c", script, "verify", path, "--json"))
    assert facts["ok"] and facts["checksums"] == [roulade.load(path).description["checksum"]]
    assert main(["verify", str(path), "--rtol", "0"]) == 2
    flip(path, weights_in(path))
    assert main(["verify", str(path)]) == main(["verify", "model.onnx", str(path)]) == 3
    assert capsys.readouterr().err.count("checksum does not match") == 2
    shutil.copy(STORED / "format-3-graph.so", path)
    assert main(["verify", str(path)]) == 3 and "no checksum" in capsys.readouterr().err
