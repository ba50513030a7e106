"""Whatever file is given to `compile` or `load`, the error names it and the cause."""

import io
import zipfile

import numpy as np
import onnx
import pytest
import torch
from c_programs import run

import roulade

LAYER, X = torch.nn.Linear(3, 2), torch.ones(1, 3)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def saved(save, thing, **options):
    save(thing, file := io.BytesIO(), **options)
    return file.getvalue()


def opened(path):
    return roulade.load(path) if path.suffix == ".so" else roulade.compile(path)


def product():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[3] x) => (float[3] y) { y = Mul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3, "float32"), "w"))
    return model


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "net.so"
    roulade.compile(product()).export(path)
    program = saved(torch.export.save, torch.export.export(LAYER, (X,)))
    return {".so": path.read_bytes(), ".onnx": product().SerializeToString(), ".pt2": program}


@pytest.mark.parametrize("suffix", [".onnx", ".pt2", ".so", ".pth"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (POINTER, "Git LFS pointer"),
        (saved(torch.save, LAYER.state_dict()), "checkpoint"),
        (saved(torch.save, LAYER.state_dict(), _use_new_zipfile_serialization=False), "checkpoint"),
        (b'\x38\0\0\0\0\0\0\0{"weight":{"dtype":"F32"', "safetensors"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "web page"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_foreign_file(tmp_path, suffix, content, cause):
    path = tmp_path / f"net{suffix}"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(roulade.ModelError, match=rf"net\{suffix}'.*{cause}"):
        opened(path)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2", ".so"])
def test_a_file_that_is_cut_off_or_of_another_kind(whole, tmp_path, suffix):
    path, data = tmp_path / f"net{suffix}", whole[suffix]
    for length in 2, 10, 63, len(data) // 2, len(data) - 1:
        path.write_bytes(data[:length])
        with pytest.raises(roulade.ModelError, match=rf"net\{suffix}'.*cut off"):
            opened(path)
    causes = {".so": "roulade.load", ".onnx": "it is an ONNX model", ".pt2": "or a .pt2 file"}
    for other in causes.keys() - {suffix}:
        path.write_bytes(whole[other])
        with pytest.raises(roulade.ModelError, match=rf"net\{suffix}'.*{causes[other]}"):
            opened(path)
    path.unlink()
    path.mkdir()
    with pytest.raises(roulade.ModelError, match=rf"net\{suffix}'.*(directory|not a file)"):
        opened(path)


def test_a_zip_archive_is_no_pt2_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
        archive.writestr("net.onnx", "")
    with pytest.raises(roulade.ModelError, match="zip archive of another kind"):
        roulade.compile(tmp_path / "net.pt2")


def test_a_download_that_ends_in_zeros(whole, tmp_path):
    data = whole[".so"]
    (tmp_path / "net.so").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(roulade.ModelError, match=r"net\.so.*damaged"):
        roulade.load(tmp_path / "net.so")


def test_no_code_of_a_foreign_library_runs(tmp_path):
    (tmp_path / "other.c").write_text(
        "#include <stdlib.h>\n__attribute__((constructor)) void start(void) { abort(); }"
    )
    run(tmp_path, "cc", "-shared", "-fPIC", "other.c", "-o", "other.so")
    with pytest.raises(roulade.ModelError, match=r"other\.so.*not exported by Roulade"):
        roulade.load(tmp_path / "other.so")


@pytest.mark.parametrize(("content", "cause"), [(POINTER, "Git LFS pointer"), (b"1234", "cut off")])
def test_external_data_of_unstated_length(tmp_path, content, cause):
    model = product()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "w.bin")
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "w.bin").write_bytes(content)
    with pytest.raises(roulade.ModelError, match=rf"net\.onnx.*w\.bin.*{cause}"):
        roulade.compile(tmp_path / "net.onnx")


def test_an_export_that_fails_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = roulade.compile(product())
    (tmp_path / "net.so").mkdir()
    for path in "net.so", "", "..", None, "a\0b":
        with pytest.raises(roulade.RouladeError, match=r"cannot write|expected the path"):
            model.export(path)
    assert list(tmp_path.iterdir()) == [tmp_path / "net.so"]
