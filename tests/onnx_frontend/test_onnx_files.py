import numpy as np
import onnx
import pytest
from onnx_models import normal, parse

import roulade

WEIGHT = normal(3, 4)


def model():
    return parse("g (float[2, 3] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=WEIGHT)


@pytest.fixture
def saved(tmp_path):
    """A model whose weight lies beside it, in `w.bin`."""
    path = tmp_path / "model" / "net.onnx"
    path.parent.mkdir()
    onnx.save(model(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def assert_works(path):
    x = normal(2, 3)
    np.testing.assert_allclose(roulade.compile(path)(x), x @ WEIGHT, rtol=1e-5, atol=1e-6)


def test_external_data(saved):
    assert_works(str(saved))


def test_external_data_in_a_hubs_cache_of_links(saved, tmp_path):
    for name in "net.onnx", "w.bin":
        (tmp_path / name).symlink_to(saved.parent / name)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in "net.onnx", "w.bin":
        (tmp_path / name).rename(snapshot / name)
    assert_works(snapshot / "net.onnx")


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_is_not_read_from_another_folder(saved, tmp_path, way):
    outside = (saved.parent / "w.bin").rename(tmp_path / "w.bin")
    (saved.parent / "link.bin").symlink_to(outside)
    proto = onnx.load(saved, load_external_data=False)
    location = {"relative": "../w.bin", "absolute": str(outside), "link": "link.bin"}[way]
    proto.graph.initializer[0].external_data[0].value = location
    saved.write_bytes(proto.SerializeToString())
    with pytest.raises(roulade.ModelError, match=r"net\.onnx.*outside the model's folder"):
        roulade.compile(saved)


def test_external_data_that_is_cut_off_or_missing(saved):
    data = saved.parent / "w.bin"
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(roulade.ModelError, match=r"net\.onnx.*'w\.bin', is cut off"):
        roulade.compile(saved)
    data.unlink()
    with pytest.raises(roulade.ModelError, match=r"net\.onnx.*'w\.bin', is missing"):
        roulade.compile(saved)


def test_a_proto_without_its_external_data(saved):
    with pytest.raises(roulade.ModelError, match="pass the model's path"):
        roulade.compile(onnx.load(saved, load_external_data=False))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"PK\x03\x04\x00\x00", "PyTorch checkpoint"),
        (b"just some words", "another kind"),
    ],
)
def test_a_foreign_file_is_named_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "odd.onnx").write_bytes(content)
    with pytest.raises(roulade.ModelError, match=rf"odd\.onnx.*{cause}"):
        roulade.compile(tmp_path / "odd.onnx")


def test_a_file_that_is_cut_off_anywhere(tmp_path):
    data, path = model().SerializeToString(), tmp_path / "cut.onnx"
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(roulade.ModelError, match=r"cut\.onnx.*cut off"):
            roulade.compile(path)


def test_external_data_without_lengths(tmp_path):
    proto, path = model(), tmp_path / "net.onnx"
    proto.graph.initializer.append(onnx.numpy_helper.from_array(normal(7), "after"))
    onnx.save(proto, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        assert tensor.external_data.pop().key == "length"
    path.write_bytes(proto.SerializeToString())
    assert_works(path)
