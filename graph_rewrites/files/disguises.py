"""Carry through the passes what ONNX Runtime reads and onnx-ir cannot hold.

Text that is not UTF-8 gets a private-use character for each stray byte. A map or an opaque type
becomes a sparse tensor of no type, whose denotation holds the real one. Saving undoes both.
Sparse initializers and Constants are expanded for good, as ONNX Runtime expands them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor  # type: ignore[import-untyped]
from google.protobuf.message import Message  # type: ignore[import-untyped]

from .wire_format import sized_field

DISGUISED = "disguised"
"""The key in `model.meta` that says whether the model holds a disguise."""

_FIRST_ESCAPE = 0x10FF00
_ESCAPES = re.compile("([\U0010ff80-\U0010ffff]+)")
_STRAY_BYTES = {0xDC00 + byte: _FIRST_ESCAPE + byte for byte in range(0x80, 0x100)}
_MAX_DENSE_BYTES = 2**30
_TYPE_PREFIX = "ort_triton.type:"
_STRINGS = onnx.AttributeProto.DESCRIPTOR.fields_by_name["strings"]
_TENSOR_FIELDS = [
    field
    for field in onnx.TensorProto.DESCRIPTOR.fields
    if field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE)
]


def messages_in(root: Message) -> Iterator[Message]:
    """The message and all that it holds. Each may be edited before its parts are visited."""
    pending = [root]
    while pending:
        yield (message := pending.pop())
        for field, content in _fields(message):
            if field.type == FieldDescriptor.TYPE_MESSAGE:
                pending += [content] if isinstance(content, Message) else content


def needs_disguise(message: Message) -> bool:
    return _is_foreign_type(message) or next(_odd_texts(message), None) is not None


def disguise(message: Message) -> None:
    """Edit one message, but not its parts."""
    if _is_foreign_type(message):
        denotation = _TYPE_PREFIX + message.SerializeToString().hex()
        message.CopyFrom(onnx.TypeProto(denotation=denotation, sparse_tensor_type={"elem_type": 0}))
    _recode(message, lambda text: _escaped(text).encode())


def reveal(root: Message) -> None:
    """Undo the disguises in a message and all its parts."""
    for message in list(messages_in(root)):
        _recode(message, lambda text: original_bytes(text.decode()))
        if isinstance(message, onnx.TypeProto) and message.HasField("sparse_tensor_type"):
            _, prefix, content = str(message.denotation).partition(_TYPE_PREFIX)
            if prefix:
                message.ParseFromString(bytes.fromhex(content))


def original_bytes(text: str) -> bytes:
    """What the file had in the place of this text."""
    return b"".join(
        bytes(ord(char) - _FIRST_ESCAPE for char in part) if index % 2 else part.encode()
        for index, part in enumerate(_ESCAPES.split(text))
    )


def _escaped(content: bytes) -> str:
    """The escapes are themselves escaped, so different names stay different."""
    text = content.decode(errors="surrogateescape")
    text = _ESCAPES.sub(lambda found: found[0].encode().decode("ascii", "surrogateescape"), text)
    return text.translate(_STRAY_BYTES)


def _is_foreign_type(message: Message) -> bool:
    is_type = isinstance(message, onnx.TypeProto)
    return is_type and message.WhichOneof("value") in ("map_type", "opaque_type")


def _fields(message: Message) -> list[tuple[FieldDescriptor, Any]]:
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its data.
        return [
            (field, getattr(message, field.name))
            for field in _TENSOR_FIELDS
            if not field.has_presence or message.HasField(field.name)
        ]
    return message.ListFields()


def _odd_texts(message: Message) -> Iterator[tuple[FieldDescriptor, list[bytes]]]:
    """The fields with text that escaping changes. Protobuf gives bytes for what is not UTF-8."""
    for field, content in _fields(message):
        if field.type == FieldDescriptor.TYPE_STRING or field is _STRINGS:
            texts = [content] if isinstance(content, str | bytes) else content
            if not all(text.isascii() for text in texts):
                encoded = [text.encode() if isinstance(text, str) else text for text in texts]
                if any(_escaped(text).encode() != text for text in encoded):
                    yield field, encoded


def _recode(message: Message, recode: Callable[[bytes], bytes]) -> None:
    """Protobuf parses text that it would refuse to assign."""
    for field, texts in list(_odd_texts(message)):
        message.ClearField(field.name)
        message.MergeFromString(b"".join(sized_field(field.number, recode(t)) for t in texts))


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
