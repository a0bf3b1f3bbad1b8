import pytest

from support.kernels import Trial, channels_last, every_float, random, step


def repeated(x, factors):
    for axis, factor in enumerate(factors):
        x = x.repeat_interleave(factor, axis)
    return x.double()


@every_float
@pytest.mark.parametrize(
    ("shape", "factors"), [((2, 3, 4, 5), [1, 1, 2, 3]), ((1, 1, 7), [2, 3, 4]), ((0, 3), [1, 2])]
)
def test_each_element_is_repeated(shape, factors, dtype):
    x = random(*shape, dtype=dtype)
    Trial("FusedUpsample", [x], {"factors": factors}, repeated(x, factors)).check()


@pytest.mark.parametrize("nhwc", [False, True])
def test_a_feature_pyramid_adds_the_finer_level(nhwc):
    coarse, fine = channels_last(random(2, 16, 3, 5)), channels_last(random(2, 16, 6, 10))
    attributes = {"factors": [1, 1, 2, 2], "epilogue": [step("Add", "anchor", "input1")]}
    expected = repeated(coarse, [1, 1, 2, 2]) + fine
    Trial("FusedUpsample", [coarse, fine], attributes, expected, None, nhwc).check_every_path()


@pytest.mark.parametrize("factors", [[2], [1, 0], [1, 5000]])
def test_factors_that_do_not_fit_are_refused(factors):
    with pytest.raises(ValueError, match="not 2 numbers from 1 to 4096"):
        Trial("FusedUpsample", [random(2, 3)], {"factors": factors}).run()
