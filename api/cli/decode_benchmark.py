"""`ort-triton bench-decode`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from ..models.bench.models.contenders import TORCH_USUAL
from .model_commands import add_limits, add_run_arguments, add_timing_arguments

if TYPE_CHECKING:
    from ..models.bench.decode.workloads import Workload

_TUNED = ["ours-graph", "ours"]
_USUAL = ["untuned-graph", "untuned", "ort-graph", "ort-default"]
_ALL = [*_TUNED, *_USUAL, TORCH_USUAL]
_ROWS_FOR_TORCH = ("135m", "500m")


def add_decode_benchmark(commands: argparse._SubParsersAction) -> None:
    summary = "time a step of language models beside stock ONNX Runtime and torch.compile"
    parser = commands.add_parser("bench-decode", help=summary, description=f"{summary}.")
    add = parser.add_argument
    examples = "such as 135m, 500m-q4, 1b-batch8-cache8000 or 135m-prefill2048"
    add("rows", nargs="*", metavar="ROW", help=f"{examples} (default: the usual eight)")
    default = f"{', '.join(_USUAL)}, and for {' and '.join(_ROWS_FOR_TORCH)} {TORCH_USUAL}"
    contenders = {"choices": _ALL, "metavar": "NAME"}
    add("--contenders", nargs="+", help=f"any of %(choices)s (default: {default})", **contenders)
    add("--tuned", action="store_true", help=f"also tune, and time {' and '.join(_TUNED)}")
    summary = "list the kernels of a step with their times (default: for the first contender)"
    add("--kernels", nargs="*", help=summary, **contenders)
    add("--nodes", action="store_true", help="also time each distinct node of ours on its own")
    add_run_arguments(parser, cores_per_job=1)
    add_timing_arguments(parser)
    add_limits(parser)
    # Most workers only wait for their turn. With room for all, one round of timings is enough.
    parser.set_defaults(run=_bench_decode, jobs=2 * parser.get_default("jobs"))


def _bench_decode(args: argparse.Namespace) -> int:
    from ..models.bench.decode.report import format_decode_results
    from ..models.bench.decode.suite import Method, run_decode_benchmark
    from ..models.bench.decode.workloads import USUAL, Workload
    from ..models.bench.models.standings import judged
    from ..models.workers.run import Settings
    from ..session.inference_session import InferenceSession

    workloads = map(Workload.named, dict.fromkeys(args.rows or USUAL))
    entries = [(workload, _contenders(args, workload)) for workload in workloads]
    traced = [] if args.kernels is None else args.kernels or entries[0][1][:1]
    method = Method(InferenceSession, args.device, args.runs, traced, args.nodes)
    settings = Settings(args.json, args.jobs, args.timeout, args.time_limit, args.verbose)
    results = run_decode_benchmark(entries, method, settings)
    print(format_decode_results(results))
    return int(bool(judged(results).problems()))


def _contenders(args: argparse.Namespace, workload: Workload) -> list[str]:
    """torch.compile takes minutes, and has no quantised weights."""
    usual = _USUAL + [TORCH_USUAL] * (workload.name in _ROWS_FOR_TORCH)
    wanted = {*(args.contenders or usual), *_TUNED * args.tuned, *(args.kernels or ())}
    if workload.bits and not (wanted := wanted - {TORCH_USUAL}):
        raise ValueError(f"{TORCH_USUAL} does not run {workload.name}, whose weights are quantised")
    return [name for name in _ALL if name in wanted]
