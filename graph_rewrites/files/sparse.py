"""Expand sparse initializers and Constants, as ONNX Runtime does. onnx-ir cannot hold them."""

from __future__ import annotations

import numpy as np
import onnx
from google.protobuf.message import Message  # type: ignore[import-untyped]

_MAX_DENSE_BYTES = 2**30


def holds_sparse(message: Message) -> bool:
    if isinstance(message, onnx.GraphProto):
        return bool(message.sparse_initializer)
    is_constant = isinstance(message, onnx.NodeProto) and message.op_type == "Constant"
    return is_constant and any(each.name == "sparse_value" for each in message.attribute)


def expand_sparse(message: Message) -> None:
    """Edit a graph or a node that `holds_sparse`. Raises ValueError with the cause."""
    if isinstance(message, onnx.NodeProto):
        dense = _dense(message.attribute[0].sparse_tensor)
        message.attribute[0].CopyFrom(onnx.helper.make_attribute("value", dense))
        return
    outputs = {info.name for info in message.output if info.type.HasField("sparse_tensor_type")}
    for sparse in message.sparse_initializer:
        if sparse.values.name in outputs:
            raise ValueError(f"the sparse initializer '{sparse.values.name}' is an output")
        message.initializer.append(_dense(sparse))
    message.ClearField("sparse_initializer")


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    try:
        if sparse.values.external_data or sparse.indices.external_data:
            raise ValueError("its data is external")
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if dense.nbytes > _MAX_DENSE_BYTES:
            raise ValueError(f"it would take {dense.nbytes} bytes")
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        dense.put(flat, values)
    except (ValueError, TypeError, IndexError, MemoryError) as error:
        cause = f"cannot expand the sparse tensor '{sparse.values.name}': {error}"
        raise ValueError(cause) from None
    return onnx.numpy_helper.from_array(dense, sparse.values.name)
