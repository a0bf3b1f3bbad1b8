"""Seeded or stored inputs for any model."""

from __future__ import annotations

import itertools
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from .decoder_inputs import MASK as MASK
from .decoder_inputs import DecoderInputs

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    shape: Sequence[int | str | None] | None
    """Each axis is a size, a name or unknown. The whole is None when the rank is unknown."""


def random_feeds(
    session_or_model: InferenceSession | onnx.ModelProto,
    dims: Mapping[str, int] | None = None,
    batch: int = 1,
    shapes: Mapping[str, Sequence[int]] | None = None,
    zero_floats: bool = False,
    in_place: bool = False,
) -> Feeds:
    """One array for each required input, the same on every call.

    `shapes` gives whole inputs their shape and `dims` sizes axes by name. A leading axis that
    is still open is the batch. Floats are standard normal; integers are 0 or 1, which is valid
    for both masks and indices. A decoder's lengths, positions and mask fit its cache, which
    `in_place` keeps at its size where the model allows that.
    """
    inputs = required_inputs(session_or_model)
    dims, shapes = dict(dims or {}), shapes or {}
    axis_names = {axis for each in inputs for axis in each.shape or () if isinstance(axis, str)}
    _check_names("dimension", dims, axis_names)
    _check_names("input", shapes, {each.name for each in inputs})

    for each in inputs:
        if each.name in shapes:
            dims = _named_sizes(each, shapes[each.name]) | dims
    for each in inputs:
        if each.shape and isinstance(each.shape[0], str):
            dims.setdefault(each.shape[0], batch)

    declared = {each.name: shapes.get(each.name) or each.shape or () for each in inputs}
    is_model = isinstance(session_or_model, onnx.ModelProto)
    if decoder := DecoderInputs.of(declared, session_or_model.graph if is_model else None):
        dims = decoder.implied_sizes(declared, dims, in_place) | dims
    # A mask's length is asked for last, since it may follow from the others.
    in_order = sorted(inputs, key=lambda each: each.name == MASK)
    sizes = {each.name: shapes.get(each.name) or _resolve(each, dims, batch) for each in in_order}
    values = decoder.values(sizes) if decoder else {}

    random = np.random.default_rng(0)
    feeds = {}
    for each in inputs:
        shape, is_float = sizes[each.name], each.dtype.kind == "f"
        if is_float and zero_floats:
            feeds[each.name] = np.zeros(shape, each.dtype)
        elif each.name in values and not is_float:
            feeds[each.name] = np.full(shape, values[each.name], each.dtype)
        else:
            feeds[each.name] = _draw(random, each.dtype, shape)
    return feeds


def stored_feeds(model: onnx.ModelProto, path: Path) -> Feeds:
    """The model's inputs from a file that `numpy.savez` wrote, each under its input's name."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file")
    with np.load(path) as archive:
        arrays = dict(archive)
    inputs = required_inputs(model)
    _check_names("input", arrays, {each.name for each in inputs})
    for each in inputs:
        if each.name not in arrays:
            raise ValueError(f"{path} has no array for input {each.name!r}")
        if not np.can_cast(dtype := arrays[each.name].dtype, each.dtype, "same_kind"):
            raise ValueError(f"input {each.name!r} is {each.dtype}, and {path} holds {dtype}")
        _named_sizes(each, arrays[each.name].shape)
    return {each.name: arrays[each.name].astype(each.dtype, order="C") for each in inputs}


def element_type(ort_type: str) -> np.dtype:
    """The NumPy type of what ONNX Runtime calls, for example, "tensor(float16)"."""
    name = ort_type.removeprefix("tensor(").removesuffix(")").upper()
    if name not in onnx.TensorProto.DataType.keys():  # noqa: SIM118 (not a dict)
        raise ValueError(f"a value of type {ort_type} is not a tensor")
    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name))


def describe_shapes(feeds: Feeds) -> str:
    """Inputs that all have one shape show it once, and so do many in a row, such as caches."""
    shapes = ["x".join(map(str, array.shape)) or "scalar" for array in feeds.values()]
    if len(set(shapes)) == 1:
        return shapes[0]
    runs = (list(run) for _, run in itertools.groupby(shapes))
    return ", ".join(f"{len(run)} of {run[0]}" if run[3:] else ", ".join(run) for run in runs)


def required_inputs(source: InferenceSession | onnx.ModelProto) -> list[Input]:
    if not isinstance(source, onnx.ModelProto):
        # A session reports a scalar and an unknown rank alike, as [].
        return [Input(i.name, element_type(i.type), i.shape or None) for i in source.get_inputs()]
    defaults = {tensor.name for tensor in source.graph.initializer}
    return [_declared(value) for value in source.graph.input if value.name not in defaults]


def _declared(value: onnx.ValueInfoProto) -> Input:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise ValueError(f"cannot make up a value for input {value.name!r}: it is not a tensor")
    shape = [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param
        for axis in tensor.shape.dim
    ]
    return Input(
        value.name,
        onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type),
        [None if axis in ("", "?") else axis for axis in shape]
        if tensor.HasField("shape")
        else None,
    )


def _check_names(kind: str, given: Mapping[str, Any], known: set[str]) -> None:
    if unknown := sorted(given.keys() - known):
        raise ValueError(f"the model has no {kind} named {unknown[0]!r}; it has {sorted(known)}")


def _named_sizes(declared: Input, shape: Sequence[int]) -> dict[str, int]:
    if declared.shape is None:
        return {}
    pairs = list(zip(declared.shape, shape, strict=False))
    if len(shape) != len(declared.shape) or any(
        isinstance(axis, int) and axis != size for axis, size in pairs
    ):
        raise ValueError(
            f"input {declared.name!r} has shape {list(declared.shape)}, "
            f"which {list(shape)} does not fit"
        )
    return {axis: size for axis, size in pairs if isinstance(axis, str)}


def _resolve(declared: Input, dims: Mapping[str, int], batch: int) -> list[int]:
    sizes = []
    for index, axis in enumerate(declared.shape or ()):
        if isinstance(axis, int):
            sizes.append(axis)
        elif axis is not None and axis in dims:
            sizes.append(dims[axis])
        elif index == 0:
            sizes.append(batch)
        else:
            option = f"--dim {axis}=SIZE" if axis else f"--shape {declared.name}=AxBx..."
            raise ValueError(f"axis {index} of input {declared.name!r} has no size: give {option}")
    return sizes


def _draw(random: np.random.Generator, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    if dtype.kind == "O":
        return np.asarray(random.integers(0, 2, shape)).astype(str).astype(object)
    if dtype.kind in "biu":
        return np.asarray(random.integers(0, 2, shape), dtype)
    return np.asarray(random.standard_normal(shape, np.float32), dtype)
