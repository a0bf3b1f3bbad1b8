"""One pass over memory: elementwise programs, reductions, norms and pools."""

from ...spec.traits import Traits, always

ELEMENTWISE = Traits("FusedElementwise")
LAYER_NORM = Traits("FusedLayerNorm", takes_prologue=always)
LAYOUT_CHANGE = Traits("LayoutChange")
POOL = Traits("FusedPool")
REDUCE = Traits("FusedReduce", takes_prologue=always)
