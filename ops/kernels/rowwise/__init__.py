"""One pass over memory: elementwise programs, reductions, norms and pools."""

from ...spec.traits import Traits, always

DYNAMIC_QUANTIZE = Traits("FusedDynamicQuantize", takes_epilogue=False)
ELEMENTWISE = Traits("FusedElementwise", operands=0)
LAYER_NORM = Traits("FusedLayerNorm", takes_prologue=always, takes_maps=True)
POOL = Traits("FusedPool", dequantizes_input=True)
REDUCE = Traits("FusedReduce", takes_prologue=always, takes_maps=True)
SOFTMAX = Traits("FusedSoftmax", takes_prologue=always, takes_maps=True)
