"""The attributes that convolutions and pools draw."""

from . import movement
from .builder import require


def window_of(g, x):
    require(x.rank in (3, 4, 5))
    spatial = x.rank - 2
    kernel = [1] * spatial if g.chance(0.25) else g.integers(1, 3, spatial)
    strides = [1] * spatial if g.chance() else g.integers(1, 3, spatial)
    window = {"kernel_shape": kernel, "strides": strides}
    auto_pad = g.choice([None] * 5 + ["VALID", "SAME_UPPER", "SAME_LOWER"])
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        # ONNX Runtime has no dilated SAME padding, and pads a stride wider than the kernel oddly.
        return window | {"auto_pad": auto_pad, "strides": list(map(min, strides, kernel))}
    pads = None if auto_pad else [g.randrange(size) for size in kernel * 2]
    dilations = g.integers(1, 2, spatial) if g.chance(0.3) else None
    return window | {"auto_pad": auto_pad, "pads": pads, "dilations": dilations}


def groups_of(g, x):
    """How many groups, and the channels that each reads and writes."""
    channels = x.size(1)
    group = g.choice([1, movement.divisor(g, channels), channels])
    return group, channels // group, g.choice([channels // group, g.randint(1, 5)])
