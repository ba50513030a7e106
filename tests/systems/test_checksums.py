"""Every kind of export has a checksum, and the runtime reads it on any machine."""

import hashlib
import platform
import re
import shutil
import struct

import pytest
from deployment.damage import compiled, flip, unnoticed, weights_in
from machines import needs, needs_zig, run

import roulade
from roulade_runtime.library import Library, checksums

pytestmark = [needs_zig, needs("llvm-strip", "llvm-objdump", "strip", "ranlib")]

WINDOWS = {"system": "windows", "target": "x86-64"}
KINDS = {  # How each is compiled, and why Linux does not load it.
    "net.dll": (WINDOWS, "for windows, and this system is linux"),
    "intel.dylib": ({"system": "macos", "target": "x86-64"}, "for macos"),
    "arm.dylib": ({"system": "macos", "target": "aarch64"}, "for macos"),
    "net.wasm": ({"target": "wasm32"}, "WebAssembly"),
    "linux.a": ({}, "static library"),
    "windows.a": (WINDOWS, "static library"),
    "ios.a": ({"system": "ios", "target": "aarch64"}, "static library"),
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name, (options, _) in KINDS.items():
        compiled(**options).export(folder / name, static=name.endswith(".a"))
    return folder


@pytest.fixture
def path(exports, name, tmp_path):
    return shutil.copy(exports / name, tmp_path / name)


@pytest.mark.parametrize("name", KINDS)
def test_it_is_whole_but_not_for_this_system(name, path):
    assert len(checksums(path)) == 1
    with pytest.raises(roulade.ModelError, match=f"{name}.*{KINDS[name][1]}"):
        roulade.load(path, verify=True)
    assert not unnoticed(path, [weights_in(path), path.read_bytes().index(b'"methods"') + 20])
    unnoticed(path, range(1500))  # Damaged headers give no other error.


@pytest.mark.parametrize("name", KINDS)
def test_it_is_cut_off(name, path):
    data = path.read_bytes()
    for length in 1, 3, 7, 50, 300, len(data) // 2, len(data) - 2:
        path.write_bytes(data[:length])
        with pytest.raises(roulade.ModelError, match="cut off"):
            roulade.load(path)


@pytest.mark.parametrize("name", ["net.dll", "intel.dylib", "arm.dylib"])
def test_a_flipped_bit_is_noticed_in_every_section(name, path):
    data, places = path.read_bytes(), []
    dump = run(path.parent, "llvm-objdump", "--full-contents", path)
    dump = re.sub(r"section \.buildid:\n( .*\n)*", "", dump)  # Only debuggers read it.
    for line in re.findall(r"^ \w+ ((?:\w{8} ){4}) ", dump, re.M)[::5]:
        if data.count(content := bytes.fromhex(line)) == 1:
            places.append(data.index(content) + len(places) % 16)
    assert len(places) > 100 and not unnoticed(path, places)


@pytest.mark.parametrize("name", ["net.wasm"])
def test_all_of_webassembly_is_covered(name, path):
    assert not unnoticed(path, range(0, path.stat().st_size, 7))


@pytest.mark.parametrize(
    ("name", "tool"),
    [
        ("net.dll", ["strip"]),
        ("intel.dylib", ["llvm-strip", "-x"]),
        ("arm.dylib", ["llvm-strip", "-x"]),  # It signs it again.
        ("linux.a", ["ranlib", "-U"]),
    ],
)
def test_it_survives_tools(name, path, tool):
    before = path.read_bytes(), checksums(path)
    run(path.parent, *tool, path)
    assert path.read_bytes() != before[0] and checksums(path) == before[1]


def test_a_universal_file_has_a_checksum_for_each_slice(exports, tmp_path):
    slices, room = [exports / "intel.dylib", exports / "arm.dylib"], 1 << 20
    data = struct.pack(">II", 0xCAFEBABE, 2)
    for k, own in enumerate(slices, 1):
        data += struct.pack(">4s4sIII", own.read_bytes()[7:3:-1], b"", k * room, room, 14)
    path = tmp_path / "both.dylib"
    path.write_bytes(
        b"".join(x.ljust(room, b"\0") for x in (data, *(x.read_bytes() for x in slices)))
    )
    assert checksums(path) == [checksums(own)[0] for own in slices]
    flip(path, 2 * room + weights_in(slices[1]))
    with pytest.raises(roulade.ModelError, match="damaged"):
        checksums(path)


def test_the_ad_hoc_signature_holds_after_sealing(exports):
    data = (exports / "arm.dylib").read_bytes()
    directory = data[data.rindex(b"\xfa\xde\x0c\x02") :]
    start, pages, limit, shift = struct.unpack_from(">16xI8xII3xB", directory)
    hashes = (
        hashlib.sha256(data[:limit][k << shift :][: 1 << shift]).digest() for k in range(pages)
    )
    assert pages > 1 and directory[start:].startswith(b"".join(hashes))


def test_a_mac_reads_its_own_half(tmp_path, monkeypatch):
    compiled(system="macos", target=["aarch64", "x86-64"]).export(path := tmp_path / "both.dylib")
    assert len(set(checksums(path))) == 2
    for spelling, name in ("arm64", "aarch64"), ("x86_64", "x86_64"):
        monkeypatch.setattr(platform, "machine", lambda spelling=spelling: spelling)
        assert Library(path).description["architecture"] == name
