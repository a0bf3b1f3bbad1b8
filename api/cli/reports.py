"""Keeps the reports that commands write from taking the place of the files that they read."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

_REPORTS = ("json", "trace", "chart")


def check_reports(args: argparse.Namespace) -> None:
    files = [
        (option, Path(each))
        for option, given in vars(args).items()
        for each in (given if isinstance(given, list) else [given])
        if isinstance(each, str | Path) and os.path.isfile(each)  # noqa: PTH113 (any length)
    ]
    for report, target in (file for file in files if file[0] in _REPORTS):
        if any(option != report and target.samefile(other) for option, other in files):
            raise ValueError(f"--{report} would overwrite {target}, which this command is given")
