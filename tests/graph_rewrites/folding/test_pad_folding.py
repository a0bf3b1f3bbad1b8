import pytest

from support.graphs import ints, parse_model
from support.normalising import check_normalised

SPATIAL = ints(0, 0, 1, 2, 0, 0, 3, 0)


@pytest.mark.parametrize(
    ("pad", "conv", "pads", "left"),
    [
        ("Pad(x, pads)", "<pads=[1,0,0,2]>", SPATIAL, "Conv"),
        ("Pad(x, pads, zero)", '<auto_pad="VALID">', SPATIAL, "Conv"),
        ("Pad(x, pads, , axes)", "", ints(1, 2, 3, 0), "Conv"),
        ("Pad(x, pads, one)", "", SPATIAL, "Pad Conv"),
        ('Pad<mode="reflect">(x, pads)', "", SPATIAL, "Pad Conv"),
        ("Pad(x, pads)", '<auto_pad="SAME_UPPER">', SPATIAL, "Conv"),
        ("Pad(x, pads)", "<pads=[1,1,1,1]>", ints(0, 0, -1, 0, 0, 0, 0, 0), "Pad Conv"),
        ("Pad(x, pads)", "", ints(1, 0, 1, 1, 0, 0, 1, 1), "Pad Conv"),
    ],
)
def test_only_spatial_zeros_fold(pad, conv, pads, left):
    text = f"(float[N,3,5,6] x) => (y) {{ p = {pad}  y = Conv{conv}(p, w) }}"
    model = parse_model(text, pads=pads, axes=ints(-1, 2), zero=0.0, one=1.0, w=(2, 3, 3, 3))
    check_normalised(model, left)


@pytest.mark.parametrize(("value", "left"), [(0.0, "Conv"), (0.5, "Pad Conv")])
def test_attribute_form(value, left):
    text = f"""(float[1,3,5] x) => (y) {{
        p = Pad<pads=[0,0,1,0,0,2], value={value}>(x)  y = Conv(p, w)
    }}"""
    check_normalised(parse_model(text, opset=9, w=(2, 3, 3)), left)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    ("size", "stride", "left"),
    [(5, 2, "Conv"), (6, 3, "Conv"), ("L", 1, "Conv"), ("L", 2, "Pad Conv"), (5, 8, "Pad Conv")],
)
def test_same_padding_folds_if_every_run_pads_alike(auto_pad, size, stride, left):
    text = f"""(float[1,3,{size}] x) => (y) {{
        p = Pad(x, pads)  y = Conv<auto_pad="{auto_pad}", strides=[{stride}]>(p, w)
    }}"""
    check_normalised(parse_model(text, pads=ints(0, 0, 1, 0, 0, 2), w=(2, 3, 4)), left)
