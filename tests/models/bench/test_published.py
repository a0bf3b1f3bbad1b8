"""The published tables and headlines are those of the stored results."""

import re
import runpy

import pytest

from support.hand_made import ROOT

FOLDER = ROOT / "benchmarks"
TABLES = (FOLDER / "tables.md").read_text()
SECTIONS = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", TABLES, re.S | re.M))


def headlines(name):
    """The mean and the worst row for each rival in turn, or else each of a few rows."""
    if name == "autotune":
        return re.findall(r"^\| \w.* ([\d.]+x) \|$", SECTIONS[name], re.M)
    if name == "everyday":
        return re.findall(r"(?:each at most 5x|the worst) +(\S+x)", SECTIONS[name])
    footers = re.findall(r"^\| \*\*(?:Geometric mean|Worst row).*", SECTIONS[name], re.M)
    columns = zip(*(re.findall(r"[\d.]+x", line) for line in footers), strict=True)
    return [ratio for column in columns for ratio in column]


def ratios_in_tables(page, until):
    lines = (ROOT / page).read_text().partition(until)[0].splitlines()
    return re.findall(r"[\d.]+x", "".join(line for line in lines if line.startswith("|")))


def test_the_tables_are_current():
    assert runpy.run_path(str(FOLDER / "tables.py"))["tables"]() == TABLES
    assert SECTIONS.keys() == {path.stem for path in FOLDER.glob("*.json")}


@pytest.mark.parametrize(
    "page, until, names",
    [
        ("README.md", "## Limits", "zoo field everyday"),
        (
            "docs/benchmarks.md",
            "## Start-up",
            "zoo field held_out more_models fp32 autotune everyday",
        ),
    ],
)
def test_the_headlines_are_the_tables(page, until, names):
    expected = [ratio for name in names.split() for ratio in headlines(name)]
    assert expected and ratios_in_tables(page, until) == expected
