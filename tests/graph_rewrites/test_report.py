from collections import Counter

from ort_triton.graph_rewrites.report import LeftAlone, Report


def test_equal_reasons_are_grouped():
    report = Report(9, 6, fused=Counter({"Conv + ReLU": 2}), notes=["Mind the gap."])
    report.left_alone = [LeftAlone(f"conv{i}", "Conv", "it is 3-D") for i in range(5)]
    assert str(report).splitlines() == [
        "Nodes: 9 before, 6 after",
        "",
        "Fused:",
        "     2  Conv + ReLU",
        "",
        "Left alone:",
        "     5  Conv: it is 3-D (conv0, conv1, conv2 and 2 more)",
        "",
        "Notes:",
        "  Mind the gap.",
    ]


def test_names_cannot_drive_the_terminal():
    report = Report(left_alone=[LeftAlone("é\n\x1b[2J\u202e", "Conv", "why")])
    assert str(report).endswith(r"Conv: why (é\n\x1b[2J\u202e)")
