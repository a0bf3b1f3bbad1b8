"""Compare quantised results, where the last bit before a rounding may decide a whole step."""

import math

import numpy as np


def assert_same_but_for_flips(actual, expected, *, step=1, most_steps=1, share=0.01):
    """At most `share` of the elements, or two, differ by up to `most_steps`, and with no bias.

    For dequantised results, `step` is the scale. Several quantisers in a row need more
    `most_steps`. Flips go both ways, except at exact ties, so choose scales that make none.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    steps = (actual.astype(np.float64) - expected.astype(np.float64)) / step
    noise = 2.0**-10 * abs(expected / step) * (expected.dtype == np.float16) + 2.0**-10
    assert (abs(steps) <= most_steps + noise).all(), f"off by up to {abs(steps).max():.3g} steps"
    flips = np.sign(steps[abs(steps) > noise])
    assert flips.size <= max(2, share * steps.size), f"{flips.size} of {steps.size} elements differ"
    assert abs(flips.sum()) <= 4 * math.sqrt(flips.size), "the differences go one way"
