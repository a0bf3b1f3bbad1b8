"""Just enough of protobuf's encoding to read and write weights without copying them.

Each trip through the protobuf library copies a weight twice, which takes longer than all passes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx
from onnx import GraphProto, ModelProto, TensorProto

INLINE = "the model's own file"
"""The location of the external data that `without_weights` refers to."""

MIN_WEIGHT_BYTES = 4096
ALIGNMENT = 4096
"""Of tensors in a file of external data. It lets a runtime map each of them."""

Chunk = bytes | memoryview
_Span = tuple[int, int]

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def without_weights(content: bytes) -> bytes:
    """The same model, in which each large initializer refers to its place in `content`."""

    def edited(span: _Span, wanted: int, edit: Callable[[_Span], bytes]) -> bytes:
        parts: list[Chunk] = []
        for number, start, inner in _fields(content, *span):
            if number == wanted and inner[1] - inner[0] >= MIN_WEIGHT_BYTES:
                parts += _sized(number, [edit(inner)])
            else:
                parts.append(content[start : inner[1]])
        return b"".join(parts)

    def graph(span: _Span) -> bytes:
        return edited(span, GraphProto.INITIALIZER_FIELD_NUMBER, tensor)

    def tensor(span: _Span) -> bytes:
        fields = list(_fields(content, *span))
        raw = [inner for number, _, inner in fields if number == TensorProto.RAW_DATA_FIELD_NUMBER]
        numbers = {number for number, _, _ in fields}
        is_large = len(raw) == 1 and raw[0][1] - raw[0][0] >= MIN_WEIGHT_BYTES
        if not is_large or TensorProto.EXTERNAL_DATA_FIELD_NUMBER in numbers:
            return content[slice(*span)]
        place = {"location": INLINE, "offset": raw[0][0], "length": raw[0][1] - raw[0][0]}
        entries = [onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items()]
        reference = TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries)
        kept = [content[start : inner[1]] for _, start, inner in fields if inner != raw[0]]
        return b"".join([*kept, reference.SerializeToString()])

    try:
        return edited((0, len(content)), ModelProto.GRAPH_FIELD_NUMBER, graph)
    except (LookupError, ValueError):
        return content  # Protobuf is the judge of what is damaged.


def with_weights(model: ModelProto, weights: Mapping[str, memoryview]) -> list[Chunk]:
    """The bytes that `SerializeToString` would give if these initializers had their raw data."""
    if not weights:
        return [model.SerializeToString()]
    initializers: list[Chunk] = []
    for tensor in model.graph.initializer:
        chunks: list[Chunk] = [tensor.SerializeToString()]
        if tensor.name in weights:
            number = TensorProto.RAW_DATA_FIELD_NUMBER
            chunks = _with_field(tensor, number, _sized(number, [weights[tensor.name]]))
        initializers += _sized(GraphProto.INITIALIZER_FIELD_NUMBER, chunks)
    graph = _with_field(model.graph, GraphProto.INITIALIZER_FIELD_NUMBER, initializers)
    number = ModelProto.GRAPH_FIELD_NUMBER
    return _with_field(model, number, _sized(number, graph))


def sized_field(number: int, content: bytes) -> bytes:
    return b"".join(_sized(number, [content]))


def _with_field(
    message: ModelProto | GraphProto | TensorProto, number: int, encoded: Sequence[Chunk]
) -> list[Chunk]:
    """The message, with `encoded` in the place of one of its fields."""
    before = {field.name: value for field, value in message.ListFields() if field.number < number}
    after = {field.name: value for field, value in message.ListFields() if field.number > number}
    head, tail = (type(message)(**fields).SerializeToString() for fields in (before, after))
    return [head, *encoded, tail]


def _sized(number: int, chunks: Sequence[Chunk]) -> list[Chunk]:
    """A field's tag, its size and its content."""
    return [_encoded(number << 3 | _SIZED) + _encoded(sum(map(len, chunks))), *chunks]


def _encoded(number: int) -> bytes:
    """A number in groups of seven bits."""
    groups = bytearray()
    while number >= 0x80:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*groups, number])


def _fields(content: bytes, position: int, end: int) -> Iterator[tuple[int, int, _Span]]:
    """Each field's number, where its tag starts, and the span of its content."""
    while position < end:
        tag, first = _varint(content, position)
        if tag & 7 == _SIZED:
            size, first = _varint(content, first)
        elif tag & 7 == _VARINT:
            size = _varint(content, first)[1] - first
        else:
            size = _FIXED_SIZES[tag & 7]
        if first + size > end:
            raise ValueError("a field is longer than its message")
        yield tag >> 3, position, (first, first + size)
        position = first + size


def _varint(content: bytes, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = 0
    for index, byte in enumerate(content[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number has no end")
