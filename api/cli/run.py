"""`ort-triton run`. The program replaces this process, so its signals and status are its own."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import NoReturn

from ..drop_in.installing import install


def main() -> int:
    parser = argparse.ArgumentParser("ort-triton", allow_abbrev=False)
    add_run_command(parser.add_subparsers())
    args = parser.parse_args()
    return args.run(args)


def add_run_command(commands: argparse._SubParsersAction) -> None:
    summary = "run a Python program, and serve each of its sessions that asks for CUDA"
    parser = commands.add_parser(
        "run",
        help=summary,
        description=f"{summary}.",
        usage="ort-triton run [OPTION ...] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--precision", choices=["fp16"], help="compute fp32 models in fp16")
    summary = "treat initializers that are listed as inputs as constants"
    add("--initializers-as-constants", action="store_true", help=summary)
    summary = "a node's name, which may have wildcards, to leave out of fp16; may be repeated"
    add("--keep-fp32", action="append", default=[], metavar="NODE", help=summary)
    add("--no-cuda-graph", action="store_true", help="make every launch by itself")
    summary = "code that registers your own ops and patterns, run before the first session"
    add(
        "--import",
        dest="later_imports",
        action="append",
        default=[],
        metavar="FILE_OR_MODULE",
        help=f"{summary}; may be repeated",
    )
    add("-m", dest="is_module", action="store_true", help="the program is a module")
    add("program", nargs=argparse.REMAINDER, help="and its arguments, which are passed on unread")
    parser.set_defaults(run=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> NoReturn:
    if not (words := args.program[1:] if args.program[:1] == ["--"] else args.program):
        parser.error("name a script, a module or a command")
    try:
        install(
            precision=args.precision,
            initializers_as_constants=args.initializers_as_constants,
            keep_fp32=args.keep_fp32,
            cuda_graph=not args.no_cuda_graph,
            imports=args.later_imports,
        )
        if not args.is_module and not Path(words[0]).is_file() and shutil.which(words[0]):
            os.execvp(words[0], words)
        os.execv(sys.executable, [sys.executable, "-m" if args.is_module else "--", *words])
    except (ValueError, OSError) as error:
        parser.error(str(error))
