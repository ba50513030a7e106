"""What JavaScript sees of an exported model."""

import json
import re
import subprocess
from pathlib import Path

import onnx
import pytest
import torch
from in_node import run_script
from machines import needs, needs_zig, run
from torch import nn

import roulade
from roulade import Method
from roulade.cli import main

pytestmark = [needs("node"), needs_zig]
ROOT = Path(__file__).parents[2]
TSC = ROOT / "node_modules/.bin/tsc"


class Ledger(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("table", torch.arange(2e6))
        self.rows, self.last = torch.zeros(0, 2), None

    def forward(self, x, y):
        self.total += x.sum(0)
        return {"sum": x + y + self.total}

    def look(self, index):
        self.total += 100
        return {"found": self.table[index]}

    def note(self, row):
        self.rows = torch.cat([self.rows, row[None]])
        self.last = row * 2 if self.last is None else self.last + row * 2
        return {"large": self.rows[self.rows > 1], "last": self.last}

    def double(self, target, step):
        target.mul_(2).add_(step)

    def square(self, x):
        return {"outer": x[:, None] * x}


@pytest.fixture(scope="module")
def ledger():
    x, row, T = torch.ones(3, 2), torch.ones(2), torch.export.Dim("T", max=10**7)
    methods = {
        "look": Method((torch.tensor([1, 2]),)),
        "note": Method((row,)),
        "double": Method((row.clone(), row.clone())),
        "square": Method((torch.ones(5),), dynamic_shapes=({0: torch.export.Dim("N")},)),
    }
    options = {"dynamic_shapes": ({0: T}, {0: T}), "methods": methods, "target": "wasm32"}
    return roulade.compile(Ledger(), (x, x.clone()), **options)


@pytest.fixture
def check(ledger, tmp_path):
    ledger.export(tmp_path / "model.wasm")
    prelude = """
        const model = await load();
        const add = (m, ...x) => [...m.run({ x: floats(x, 1, 2), y: floats(2, 1, 2) }).sum.data];
        const look = (...k) => model.look({ index: { data: BigInt64Array.from(k), dims: [2] } });
    """
    return lambda script: run_script(tmp_path, prelude + script)


def test_state_is_read_set_cloned_and_reset(check):
    check("""
        assert.deepEqual([add(model, 1, 2), add(model, 1, 2)], [[2, 4], [3, 6]]);
        assert.deepEqual(model.state.get("total"), floats([2, 4], 2));
        const [twin, snapshot] = [model.clone(), model.save()];
        model.state.set("total", floats([10, 20], 2));
        assert.deepEqual([add(model, 1, 1), add(twin, 1, 1)], [[12, 22], [4, 6]]);
        model.restore(snapshot);
        assert.deepEqual(add(model, 0, 0), [2, 4]);
        refuses(() => model.restore(snapshot.subarray(1)), /not a whole snapshot/);
        model.reset();
        assert.deepEqual(add(model, 0, 0), [0, 0]);
        model.dispose(), model.dispose();
        refuses(() => add(model, 0, 0), /disposed/);
        refuses(() => model.state.get("total"), /disposed/);
        assert.deepEqual(add(twin, 0, 0), [3, 5]);
    """)


def test_state_that_grows_or_has_no_value_yet(check):
    check("""
        assert.deepEqual(model.state.keys().sort(), ["rows", "total"]);
        refuses(() => model.state.get("last"), /'last' has no value yet/);
        assert.deepEqual(model.note({ row: floats([0, 1], 2) }).large, floats([], 0));
        const { large } = model.note({ row: floats([2, 3], 2) });
        assert.deepEqual(model.state.get("rows"), floats([0, 1, 2, 3], 2, 2));
        assert.deepEqual(model.state.get("last"), floats([4, 8], 2));
        model.state.set("rows", floats([9, 0, 8, 0, 7, 0], 3, 2));
        assert.deepEqual(model.note({ row: floats([6, 0], 2) }).large, floats([9, 8, 7, 6], 4));
        assert.deepEqual(large, floats([2, 3], 2));
        refuses(() => model.state.set("rows", floats(3, 1, 3)), /\\[\\?, 2\\], got \\[1, 3\\]/);
        refuses(() => model.state.get("nothing"), /no tensor "nothing", only .*"total"/);
    """)


def test_an_argument_is_written_in_place(check):
    check("""
        const all = new Float32Array([1, 2, 3, 4]);
        const at = (k) => ({ data: all.subarray(k, k + 2), dims: [2] });
        model.double({ target: at(2), step: at(0) });
        assert.deepEqual([...all], [1, 2, 7, 10]);
        refuses(() => model.double({ target: at(1), step: at(0) }), /overlaps input "step"/);
    """)


def test_a_wrong_call_is_explained_and_changes_nothing(check):
    check("""
        const y = floats(2, 1, 2);
        for (const [x, message] of [
          [undefined, /input "x" must be { data, dims }, got Undefined/],
          [new Float32Array(2), /must be { data, dims }, got Float32Array/],
          [{ data: [1, 2], dims: [1, 2] }, /in a Float32Array, for float32, got Array/],
          [{ data: new Float64Array(2), dims: [1, 2] }, /got Float64Array/],
          [floats(3, 1, 2), /must have 2 elements, for the dims \\[1, 2\\], got 3/],
          [floats(2, 2), /must have the dims \\[T, 2\\], got \\[2\\]/],
          [floats(3, 1, 3), /must have the dims \\[T, 2\\], got \\[1, 3\\]/],
          [floats(1, 0.5, 2), /whole numbers/],
          [floats(2, -1, -2), /whole numbers/],
          [floats(4, 2, 2), /input "y" .* where T is 2/],
        ]) refuses(() => model.run({ x, y }), message);
        for (const feeds of [undefined, null, [y, y], { y }, { y, z: y }, { x: y, y, z: y }]) {
          refuses(() => model.run(feeds), /expected an object of the inputs \\["x","y"\\]/);
        }
        const long = floats(2e7 + 2, 1e7 + 1, 2);
        refuses(() => model.run({ x: long, y: long }), /T must be at most 10000000/);
        refuses(() => look(0n, 2n ** 32n), /index 4294967296 is out of range/);
        for (const n of [2 ** 14 + 2 ** 13, 2 ** 15, 2 ** 16, 2 ** 20]) { // 2^32 bytes are not 0.
          refuses(() => model.square({ x: floats(n, n) }), /not enough memory/);
        }
        refuses(() => model.flush(), /not compiled with stream=/);
        for (const seed of [0.5, "1", 2n ** 64n]) refuses(() => model.seed(seed), /a seed must/);
        assert.deepEqual(add(model, 1, 2), [2, 4]);
        assert.deepEqual(look(7n, -1n).found, floats([7, 1999999], 2));
    """)


def test_results_outlast_later_calls_and_the_growth_of_memory(check):
    check("""
        const first = model.square({ x: floats([1, 2], 2) }).outer;
        for (const n of [300, 3000, 2]) {
          const { data, dims } = model.square({ x: floats(Array(n).fill(n), n) }).outer;
          assert.deepEqual([dims, data.every((x) => x === n * n)], [[n, n], true]);
        }
        assert.deepEqual(first, floats([1, 2, 2, 4], 2, 2));
        assert.equal(first.data.buffer.byteLength, 16);
    """)


def test_memory_holds_the_weights_once_and_does_not_leak(check):
    check("""
        const { compile, instantiate } = WebAssembly;
        let compiled, memory;
        WebAssembly.compile = (bytes) => ((compiled = bytes.length), compile(bytes));
        WebAssembly.instantiate = async (module) => {
          const instance = await instantiate(module);
          return ({ memory } = instance.exports), instance;
        };
        const own = await load();
        const work = (count) => {
          for (let k = 0; k < count; k++) {
            const twin = own.clone();
            twin.note({ row: floats([2, 3], 2) }), twin.restore(twin.save()), twin.dispose();
            own.square({ x: floats(2 + (k % 50), 2 + (k % 50)) }), add(own, 1, 1);
          }
          return memory.buffer.byteLength;
        };
        assert.equal(work(100), work(20000));
        assert(compiled < 200e3 && memory.buffer.byteLength < 8e6 + 4e6);

        const abandon = async () => {
          for (let k = 0; k < 2000; k++) add(own.clone(), 1, 1);
          for (let k = 0; k < 3; k++) gc(), await new Promise((resume) => setTimeout(resume, 10));
          return memory.buffer.byteLength;
        };
        const first = await abandon();
        for (let k = 0; k < 5; k++) assert(await abandon() < first + 1e6);
    """)


def test_it_loads_from_anything_and_refuses_what_is_damaged(check):
    check("""
        const bytes = fs.readFileSync("model.wasm");
        const module = new WebAssembly.Module(bytes);
        assert.deepEqual(WebAssembly.Module.imports(module), []);
        const url = new URL("model.wasm", import.meta.url);
        const others = [new Uint8Array(bytes).buffer, Promise.resolve(new Response(bytes))];
        for (const source of ["model.wasm", url, url.href, bytes, module, ...others]) {
          const index = { data: new BigInt64Array([5n, -2n]), dims: [2] };
          assert.deepEqual([...(await load(source)).look({ index }).found.data], [5, 1999998]);
        }
        for (const [source, message] of [
          [bytes.subarray(0, -1), /cut short/],
          [bytes.subarray(0, 8), /not a whole model/],
          [Buffer.from("<!doctype html>"), /not a .wasm file/],
          [new Response("", { status: 404 }), /404/],
          [42, /expected a URL/],
        ]) await assert.rejects(load(source), { name: "RouladeError", message });
    """)


def test_the_checksum_covers_code_and_weights(ledger, tmp_path):
    ledger.export(path := tmp_path / "model.wasm")
    assert not main(["verify", str(path)])
    whole = path.read_bytes()
    for place in 2000, len(whole) - 2000:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert main(["verify", str(path)])


@needs(str(TSC))
def test_the_declarations_tell_right_from_wrong(ledger, tmp_path):
    ledger.export(tmp_path / "model.wasm")
    (tmp_path / "use.mts").write_text("""
        import load, { RouladeError, type Model } from "./model.mjs";
        const x = { data: new Float32Array(2), dims: [1, 2] };
        using model: Model = await load();
        const sum: Float32Array = model.clone().run({ x, y: x }).sum.data;
        model.look({ index: { data: new BigInt64Array(2), dims: [2] } }).found.dims[0];
        model.state.set("rows", model.state.get("rows"));
        // @ts-expect-error
        model.run({ x });
        // @ts-expect-error
        model.look({ index: x });
        // @ts-expect-error
        model.state.get("nothing");
        // @ts-expect-error
        model.flush();
    """)
    assert_well_typed(tmp_path, "use.mts")


def assert_well_typed(folder, file):
    command = TSC, "--noEmit", "--strict", "--module", "nodenext", "--lib", "es2022", file
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@needs(str(TSC))
def test_odd_names_stay_text(tmp_path):
    odd, size = "a\"'`${x}$FILE\\\n\u2028*/ é😀</script>", "*/ é"
    tensor = onnx.helper.make_tensor_value_info
    inputs = [tensor(name, 1, [size]) for name in ("__proto__", odd)]
    nodes = [onnx.helper.make_node("Add", ["__proto__", odd], ["constructor"])]
    outputs = [tensor(name, 1, [size]) for name in ("constructor", "__proto__")]
    graph = onnx.helper.make_graph(nodes, "g", inputs, outputs)
    compiled = roulade.compile(onnx.helper.make_model(graph), target="wasm32")
    compiled.export(tmp_path / "model.wasm")
    compiled.export(tmp_path / "a #b?%20'\"é$FORMAT.bin")
    script = """
        const other = await (await import(`./${encodeURIComponent(file)}`)).default();
        const results = other.run({ ["__proto__"]: floats([1], 1), [odd]: floats([2], 1) });
        assert.deepEqual(Object.entries(results), [
          ["constructor", floats([3], 1)], ["__proto__", floats([1], 1)],
        ]);
    """
    run_script(tmp_path, script, odd=odd, file="a #b?%20'\"é$FORMAT.bin.mjs")
    (tmp_path / "use.mts").write_text(f"""
        import load from "./model.mjs";
        const x = {{ data: new Float32Array(2), dims: [2] }};
        (await load()).run({{ ["__proto__"]: x, {json.dumps(odd)}: x }}).constructor.data;
    """)
    assert_well_typed(tmp_path, "use.mts")


def test_python_can_export_it_but_not_call_it(ledger, tmp_path):
    with pytest.raises(roulade.RouladeError, match="WebAssembly"):
        ledger(torch.ones(3, 2), torch.ones(3, 2))
    with pytest.raises(roulade.InputError, match="static"):
        ledger.export(tmp_path / "model.a", static=True)
    for folder in tmp_path, "":
        with pytest.raises(roulade.RouladeError, match="cannot write"):
            ledger.export(folder)
    (tmp_path / "model.mjs").write_text("// Mine.")
    with pytest.raises(roulade.RouladeError, match="did not write"):
        ledger.export(tmp_path / "model.wasm")
    assert [path.name for path in tmp_path.iterdir()] == ["model.mjs"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": "vm"}, "VM"),
        ({"system": "windows"}, "system"),
        ({"tune": True}, "tun"),
        ({"methods": {"then": Method((torch.ones(2),), model=torch.neg)}}, "promise"),
    ],
)
def test_what_does_not_go_with_it_is_refused(options, message):
    with pytest.raises(roulade.RouladeError, match=message):
        roulade.compile(nn.Linear(2, 2), (torch.ones(2),), target="wasm32", **options)


def test_the_manual_s_first_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/webassembly.md").read_text()
    python, js, *_ = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    exec(python, {})
    Path("use.mjs").write_text(js)
    assert f"// {run(tmp_path, 'node', 'use.mjs')}" in js
