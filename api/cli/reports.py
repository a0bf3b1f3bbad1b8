"""Keeps the reports that commands write from taking the place of files that matter."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

_JSON_REPORTS = ("json", "trace")
_REPORTS = (*_JSON_REPORTS, "chart")


def check_reports(args: argparse.Namespace) -> None:
    paths = [
        (option, Path(each))
        for option, given in vars(args).items()
        for each in (given if isinstance(given, list) else [given])
        if isinstance(each, Path) or (isinstance(each, str) and os.path.isfile(each))  # noqa: PTH113
    ]
    for report, target in (path for path in paths if path[0] in _REPORTS):
        if any(option != report and _is_same(target, other) for option, other in paths):
            raise ValueError(f"--{report} would overwrite {target}, which this command is given")
        # A command also reads files that no argument names, such as a model's external weights.
        if report in _JSON_REPORTS and target.is_file() and not _may_be_a_report(target):
            raise ValueError(f"--{report} would overwrite {target}, which is not a report")


def _is_same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()


def _may_be_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = b"".join(file.read(64).split())
    return not start or start.startswith((b'{"', b"[{", b"[]"))
