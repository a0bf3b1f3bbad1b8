"""A model folder of onnxruntime-genai: the shapes that it runs, and its bundle's other files."""

from __future__ import annotations

import json
import os
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from ..ep.bundle import plans_file
from ..ep.host.library import PATH as LIBRARY
from ..graph_rewrites import load_model
from ..graph_rewrites.files.loading import DATA_FILES, ModelSource
from ..graph_rewrites.files.saving import save_model
from ..graph_rewrites.graph.values import attribute_of
from ..graph_rewrites.report import printable
from ..models.decoder_inputs import MASK, WINDOWED, DecoderInputs
from ..models.feeds import required_inputs
from ..warming.input_shapes import Axes, Point
from .folder import MANIFEST

CONFIG = "genai_config.json"

_LIMITS = "prompt_length", "max_length"
_BATCHES = range(1, 9)
_MOST_LOGITS = 2**31
"""A plan for so many has 64-bit indices, and serves more too. A dry run would lack the memory."""

# With a graph the mask is as long as the cache, and beam search has a new present for each step.
_APART, _WHOLE_MASK, _GROWING_MASK = _BINDINGS = range(3)


@dataclass(frozen=True)
class GenerationAxes(Axes):
    """What varies: how the caches are bound, the batch, the new tokens and the present's rows."""

    roles: Mapping[str, str]
    """Of the model's named axes: "new", "past", "mask" or "head"."""
    head_size: int
    words: int

    def __str__(self) -> str:
        bindings, batches, prompts, lengths = self.sizes
        limits = f"prompt_length up to {prompts[-1]}, max_length up to {lengths[-1]}"
        return f"{Axes([bindings, batches], [], {})}, {limits}"

    @property
    def steps(self) -> GenerationAxes:
        """Those of one new token. They are nearly all runs, so each must have its best plans."""
        bindings, batches, _, lengths = self.sizes
        return replace(self, sizes=[bindings, batches, [1], lengths])

    def sizing(self, point: Point) -> dict[str, Any]:
        binding, batch, new, rows = point
        new = min(new, _MOST_LOGITS // (batch * self.words) + 1)
        rows = max(rows, new)
        length = (new + rows) // 2 if binding == _GROWING_MASK else rows
        if batch > 1 and new > 1:  # Only a batch of one can add a prompt to an earlier one.
            length = new
        sizes = {
            "new": new,
            "past": length - new if binding == _APART else rows,
            "mask": rows if binding == _WHOLE_MASK else length,
            "head": self.head_size,
        }
        return {"batch": batch, "dims": {axis: sizes[role] for axis, role in self.roles.items()}}


@dataclass(frozen=True)
class GenaiFolder:
    path: Path
    config: dict[str, Any]

    @classmethod
    def at(cls, source: ModelSource) -> GenaiFolder | None:
        """None unless `source` is a folder, or the config in one."""
        if not isinstance(source, str | os.PathLike):
            return None
        path = Path(source)
        if not (path.is_dir() or path.name == CONFIG):
            return None
        path = path if path.is_dir() else path.parent
        try:
            folder = cls(path, json.loads((path / CONFIG).read_bytes()))
        except FileNotFoundError:
            raise ValueError(f"{path} has no {CONFIG}: name an .onnx file instead") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path / CONFIG} is not JSON: {error}") from None
        folder._check()
        return folder

    @property
    def decoder(self) -> Path:
        return self.path / self._setting(str, "model", "decoder", "filename")

    def axes(self, asked: Axes | None, has_batches: bool) -> GenerationAxes:
        """All that the config allows, as far as the caller's sizes do not narrow it."""
        _, batches, *given = asked.sizes if asked else ((), ())
        limits = dict(zip(asked.names if asked else (), map(max, given), strict=True))
        if (asked and asked.shapes) or limits.keys() - {*_LIMITS}:
            raise ValueError(f"the sizes of such a folder are its batch, {' and '.join(_LIMITS)}")
        if 0 in (*batches, *limits.values()):
            raise ValueError(f"the batch, {' and '.join(_LIMITS)} must be above 0")
        context = self._setting(int, "model", "context_length")
        longest = min(limits.get("max_length", context), context)
        prompt = min(limits.get("prompt_length", longest), longest)
        shares = self._setting(bool, "search", "past_present_share_buffer", default=False)
        sizes = [
            _BINDINGS if shares else [_APART],
            batches if has_batches else _BATCHES,
            range(1, prompt + 1),
            range(1, longest + 1),
        ]
        head_size = self._setting(int, "model", "decoder", "head_size")
        words = self._setting(int, "model", "vocab_size")
        return GenerationAxes(sizes, _LIMITS, {}, self._roles_of_axes(), head_size, words)

    def with_whole_caches(self, scratch: Path) -> Path:
        """The decoder, or a copy in which no cache drops keys. No kernel of ours does that."""
        model = load_model(self.decoder)
        if not (windowed := _windowed(model)):
            return self.decoder
        warnings.warn(
            f"{len(windowed)} layer(s) kept only their window of the cache. In the bundle they "
            "keep all of it, which takes more memory",
            stacklevel=3,
        )
        for node in windowed:
            del node.attributes[WINDOWED]
        save_model(model, scratch / self.decoder.name)
        return scratch / self.decoder.name

    def complete(self, bundle: Path) -> None:
        """Add the config, and the files that are not the decoder's, such as the tokenizer's."""
        original = load_model(self.decoder)
        replaced = {self.decoder.resolve(), *original.meta[DATA_FILES]}
        ours = {CONFIG, MANIFEST, plans_file.FILE_NAME, LIBRARY.name, self.decoder.name}
        for file in self.path.iterdir():
            if file.is_file() and file.name not in ours and file.resolve() not in replaced:
                shutil.copyfile(file, bundle / file.name)

        options = self._setting(dict, "model", "decoder", "session_options", default={})
        cuda = [each for each in options.get("provider_options", ()) if _is_cuda(each)]
        options = options | {
            "provider_options": cuda or [{"cuda": {}}],
            "custom_ops_library": LIBRARY.name,
        }
        model = self.config["model"]
        decoder = model["decoder"] | {"filename": self.decoder.name, "session_options": options}
        if _windowed(original):
            decoder.pop("sliding_window", None)
        config = self.config | {"model": model | {"decoder": decoder}}
        (bundle / CONFIG).write_text(json.dumps(config, indent=4) + "\n")

    def _check(self) -> None:
        decoder = "model", "decoder"
        if self._setting(list, *decoder, "pipeline", default=[]):
            raise self._refusal("its decoder is a pipeline of several models")
        self._setting(list, *decoder, "session_options", "provider_options", default=[])
        library = self._setting(str, *decoder, "session_options", "custom_ops_library", default="")
        if library not in ("", LIBRARY.name):
            raise self._refusal(f"it already loads the library {library}, and can name only one")
        for part, settings in self._setting(dict, "model").items():
            name = str(settings.get("filename", "")) if isinstance(settings, dict) else ""
            if part != "decoder" and Path(name).name != name:
                raise self._refusal(f"its {part} lies in another folder: move {name} beside it")
        load_model(self.decoder)  # It says plainly what is wrong with the file.

    def _roles_of_axes(self) -> dict[str, str]:
        model = onnx.load(self.decoder, format="protobuf", load_external_data=False)
        shapes = {each.name: each.shape or () for each in required_inputs(model)}
        if not (inputs := DecoderInputs.of(shapes, model.graph)):
            raise self._refusal("its decoder has no key and value caches")
        mask = self._setting(str, "model", "decoder", "inputs", MASK, default=MASK)
        *_, total = shapes.get(mask) or [None]
        roles = {total: "mask", shapes[inputs.tokens][1]: "new"}
        for *_, past, head in map(shapes.__getitem__, inputs.caches):
            roles |= {past: "past", head: "head"}
        return {axis: role for axis, role in roles.items() if isinstance(axis, str)}

    def _setting(self, kind: type, *keys: str, default: Any = None) -> Any:
        value: Any = self.config
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        value = default if value is None else value
        if type(value) is not kind or (type(value) is int and value < 1):
            raise self._refusal(f"{'.'.join(keys)} is missing or not valid")
        return value

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(printable(f"{self.path / CONFIG}: {cause}"))


def _windowed(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if attribute_of(node, WINDOWED, 0)]


def _is_cuda(provider: object) -> bool:
    return isinstance(provider, dict) and [name.lower() for name in provider] == ["cuda"]
