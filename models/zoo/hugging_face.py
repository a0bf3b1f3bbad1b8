"""Models of the transformers library, as modules that take and return plain tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from .catalog import LEAN, PLAIN


class Transformer(nn.Module):
    """Gives the model's first output. Its inputs are a signal, or ids, a mask and maybe types."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, mask: Tensor | None = None, types: Tensor | None = None) -> Tensor:
        if mask is not None and self.model.config._attn_implementation in (PLAIN, LEAN):
            mask = self._additive(mask)
        optional = {"attention_mask": mask, "token_type_ids": types}
        given = {name: tensor for name, tensor in optional.items() if tensor is not None}
        outputs = self.model(x, **given)
        return outputs if isinstance(outputs, Tensor) else outputs[0]

    def _additive(self, mask: Tensor) -> Tensor:
        length, dtype = mask.shape[1], self.model.dtype
        is_causal = self.model.can_generate()
        rows = 1 if self.model.config._attn_implementation == LEAN and not is_causal else length
        visible = torch.ones(rows, length, dtype=dtype, device=mask.device)
        if is_causal:
            visible = visible.tril()
        return (1 - mask[:, None, None, :].to(dtype) * visible) * torch.finfo(dtype).min


def create(
    class_name: str,
    config: Mapping[str, Any],
    attention: str | None = None,
    folder: Path | None = None,
    **arguments: Any,
) -> Transformer:
    """The model saved in `folder`, or else one with `config` and arbitrary weights."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    register = transformers.AttentionInterface.register
    register(PLAIN, partial(_attention, _plain))
    register(LEAN, partial(_attention, nn.functional.scaled_dot_product_attention))
    kind = getattr(transformers, class_name)
    if folder is None:
        model = kind(kind.config_class(**config, attn_implementation=attention), **arguments)
    else:
        model, loading = kind.from_pretrained(
            folder, attn_implementation=attention, output_loading_info=True, **arguments
        )
        if missing := sorted(loading["missing_keys"]):
            raise ValueError(f"{folder} holds no {class_name} weights: {missing[0]} is missing")
    model.config.use_cache = False
    for layer in model.modules():
        if attention == PLAIN and isinstance(layer, transformers.Conv1D):
            layer.forward = partial(_project, layer)
    return Transformer(model).eval()


def _project(layer: Any, x: Tensor) -> Tensor:
    """GPT-2's projection without its Reshapes, one of which `optimize_for_ort` would lose."""
    return x @ layer.weight + layer.bias


def _attention(
    attend: Callable[..., Tensor], module: nn.Module, *qkv_and_mask: Any, **_: Any
) -> tuple[Tensor, None]:
    """The library builds no mask for an attention function that is not its own."""
    return attend(*qkv_and_mask).transpose(1, 2).contiguous(), None


def _plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    scores = query @ key.transpose(2, 3) * query.shape[-1] ** -0.5
    return (scores if mask is None else scores + mask).softmax(-1) @ value
