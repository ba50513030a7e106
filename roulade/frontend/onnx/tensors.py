"""ONNX's tensors and element types as NumPy's."""

import math

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from ...errors import ModelError, UnsupportedError
from ...ir import DTYPES
from ..sparse import filled, invalid

CODES: dict[str, int] = {
    dtype: helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in DTYPES
}
_DTYPES = {code: dtype for dtype, code in CODES.items()} | {TensorProto.BFLOAT16: "float32"}
_NIBBLES = TensorProto.INT4, TensorProto.UINT4


def dtype_of(code: int) -> str:
    """The graph holds a bfloat16 as a float32."""
    if code in _DTYPES:
        return _DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an element type")
    name = TensorProto.DataType.Name(code).lower()
    raise UnsupportedError(f"tensors of {name} are not supported")


def array_of(tensor: TensorProto | SparseTensorProto) -> np.ndarray:
    try:
        return _dense(tensor) if isinstance(tensor, TensorProto) else _filled(tensor)
    except (ValueError, IndexError) as error:
        shape = list(tensor.dims)
        raise ModelError(f"a tensor's data does not fit its shape {shape}: {error}") from error


def nibbles_of(tensor: TensorProto | SparseTensorProto) -> np.ndarray | None:
    """A tensor of 4-bit integers, signed or not, as int8."""
    if not isinstance(tensor, TensorProto) or tensor.data_type not in _NIBBLES:
        return None
    return _stored(tensor).astype("int8")


def _dense(tensor: TensorProto) -> np.ndarray:
    dtype = dtype_of(tensor.data_type)
    return _stored(tensor).astype(dtype, copy=False)


def _stored(tensor: TensorProto) -> np.ndarray:
    if tensor.data_location == TensorProto.EXTERNAL:
        raise ModelError(
            f"the tensor {tensor.name!r} is stored in a file of its own: "
            "pass the model's path, or load the model with its external data"
        )
    return numpy_helper.to_array(tensor)


def _filled(tensor: SparseTensorProto) -> np.ndarray:
    values, indices = _dense(tensor.values), _dense(tensor.indices)
    shape = tuple(tensor.dims)
    if indices.ndim == 1:  # Positions in the flattened tensor.
        return filled((math.prod(shape),), indices[None], values).reshape(shape)
    if indices.shape[1:] != (len(shape),):
        raise invalid(shape, f"it has indices of shape {list(indices.shape)}")
    return filled(shape, indices.T, values)
