import numpy as np
import pytest

from ort_triton.models.validate.accuracy import compare, top1_agreement

NAN, INF = np.nan, np.inf
REFERENCE = np.array([3.0, 4.0])


def problem(ours, stock=REFERENCE, reference=REFERENCE, floor=1e-4):
    return compare(["y"], [np.asarray(ours)], [stock], [reference], floor).problem


@pytest.mark.parametrize(
    ("ours", "stock", "passes"),
    [
        (1.49e-2, 1e-2, True),
        (1.51e-2, 1e-2, False),
        (0.9e-4, 0, True),
        (1.1e-4, 0, False),
        (1e-2, 1, False),
        (1e-2, INF, False),
        (INF, INF, False),
    ],
)
def test_the_limit_follows_stock_error_down_to_the_floor(ours, stock, passes):
    assert (problem(REFERENCE * (1 + ours), REFERENCE * (1 + stock)) is None) == passes


def test_shapes_and_types_count():
    assert "shape [1, 2], not [2]" in problem(REFERENCE[None])
    assert "float32, not float64" in problem(REFERENCE.astype(np.float32))


def test_nans_and_infinities_must_be_the_references():
    special = np.array([NAN, INF, 1.0])
    assert problem(special, special, special) is None
    for wrong in ([0, INF, 1], [NAN, -INF, 1], [NAN, INF, NAN]):
        assert "NaNs" in problem(wrong, special, special)


def test_integers_get_no_floor():
    labels = np.arange(100_000)
    assert problem(labels, labels, labels) is None
    assert problem(np.minimum(labels, 99_998), labels, labels)


def test_a_large_output_does_not_hide_a_small_one():
    expected = [REFERENCE * 1e9, [{"cat": 0.5}]]
    comparison = compare(["a", "b"], [expected[0], [{"cat": 0.6}]], expected, expected, 1e-4)
    assert comparison.problem.startswith("output 'b'")
    assert comparison.error == pytest.approx(0.2)
    assert "length" in compare(["a", "b"], [expected[0], []], expected, expected, 1e-4).problem


def test_top1_is_for_class_scores_only():
    assert top1_agreement(np.array([[1.0, 0], [1, 0]]), np.eye(2)) == 0.5
    assert top1_agreement(np.ones((2, 2, 2)), np.ones((2, 2, 2))) is None
