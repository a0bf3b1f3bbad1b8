"""`ort-triton bench-programs`."""

from __future__ import annotations

import argparse
from pathlib import Path

from .size_options import positive_integer


def add_program_benchmark(commands: argparse._SubParsersAction) -> None:
    summary = "time the recorded calls of real programs, under `run` and on ONNX Runtime alone"
    parser = commands.add_parser("bench-programs", help=summary, description=f"{summary}.")
    add = parser.add_argument
    add("recordings", nargs="+", type=Path, metavar="RECORDING", help="as in benchmarks/calls/")
    add("--models", type=Path, default=Path(), metavar="FOLDER", help="where their models are")
    both = ["fp32", "fp16"]
    add("--precision", nargs="+", choices=both, default=both, help="ours (default: both)")
    add("--json", type=Path, metavar="FILE", help="write the results here, as they come")
    add("--time-limit", type=positive_integer, metavar="SECONDS", help="for the whole run")
    parser.set_defaults(run=_bench_programs)


def _bench_programs(args: argparse.Namespace) -> int:
    from ..drop_in.installing import install
    from ..models.bench.programs.recording import Recording
    from ..models.bench.programs.suite import format_program_results, run_program_benchmark
    from ..models.workers.run import Settings

    recordings = [Recording.load(path) for path in args.recordings]
    settings = Settings(args.json, time_limit=args.time_limit, verbose=True)
    results = run_program_benchmark(recordings, args.models, args.precision, install, settings)
    print(format_program_results(results))
    return int(bool(results.problems()))
