"""Reads a model from its file, with the tensors that are stored beside it."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from roulade_runtime.foreign import LFS_POINTER, recognize

from ...errors import ModelError
from .tensors import CODES


def read_model(path: Path) -> ModelProto:
    try:
        model = _parse(path.read_bytes())
        for tensor in tensors_in(model):
            if tensor.data_location == TensorProto.EXTERNAL:
                _load_external(tensor, path)
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"cannot read {str(path)!r} as an ONNX model: {error}") from error
    return model


def check_complete(model: ModelProto) -> None:
    """A file that is cut between two fields still parses, and so do some files of other kinds."""
    if not model.graph.output:
        raise ModelError("the model has no graph with outputs, so it is cut off or is no model")
    if not model.opset_import:
        raise ModelError("the model imports no opset, so it is cut off or is no model")


def _parse(data: bytes) -> ModelProto:
    if cause := recognize(data[:64], "onnx"):
        raise ModelError(cause)
    try:
        model = ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError("it is cut off, damaged, or a file of another kind") from error
    check_complete(model)
    return model


def _load_external(tensor: TensorProto, model_path: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"the external data of {tensor.name!r}, {location!r},"
    try:
        path = (model_path.parent / location).resolve()
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", -1))
    except (ValueError, RuntimeError) as error:
        raise ModelError(f"{subject} has a broken entry: {error}") from error
    # A model hub's cache links both the model and its data into one other folder.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    if not any(map(path.is_relative_to, folders)):
        raise ModelError(f"{subject} lies outside the model's folder")
    if not path.is_file():
        raise ModelError(f"{subject} is missing")
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:  # It would pass for a small tensor.
            raise ModelError(f"{subject} is a Git LFS pointer; run `git lfs pull`")
        if offset < 0 or offset + max(length, _bytes_of(tensor)) > path.stat().st_size:
            raise ModelError(f"{subject} is cut off")
        file.seek(offset)
        tensor.raw_data = file.read(_bytes_of(tensor) if length < 0 else length)
    tensor.data_location = TensorProto.DEFAULT


def _bytes_of(tensor: TensorProto) -> int:
    """A length need not be stored. Types that Roulade lacks are left to be refused later."""
    sizes = {code: np.dtype(dtype).itemsize for dtype, code in CODES.items()}
    sizes[TensorProto.BFLOAT16] = 2
    return max(0, math.prod(tensor.dims)) * sizes.get(tensor.data_type, 0)


def tensors_in(model: ModelProto) -> Iterator[TensorProto]:
    pending: list[object] = [model.graph, *(n for body in model.functions for n in body.node)]
    while pending:
        item = pending.pop()
        if isinstance(item, TensorProto):
            yield item
        elif isinstance(item, SparseTensorProto):
            pending += item.values, item.indices
        elif isinstance(item, GraphProto):
            pending += *item.initializer, *item.sparse_initializer, *item.node
        elif isinstance(item, NodeProto):
            for attribute in item.attribute:
                fields = (name for name in ("t", "sparse_tensor", "g") if attribute.HasField(name))
                pending += (getattr(attribute, name) for name in fields)
