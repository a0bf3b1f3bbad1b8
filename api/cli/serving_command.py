"""The options of `ort-triton bench-serving`, which measures this folder's public session."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from ..ep.cuda.targets import GPU_NAMES
from ..models.zoo.catalog import ATTENTIONS, ZooModel, find_model
from ..models.zoo.export import EXPORTERS
from .size_options import add_dim_argument, positive_integer

_PARTS = ("start", "bundle", "soak", "variants", "rewriting")


def add_serving_command(commands: argparse._SubParsersAction) -> None:
    summary = "time start-up, new shapes and bundles, and watch memory over many runs"
    parser = commands.add_parser("bench-serving", help=summary, description=f"{summary}.")
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a zoo model, or an .onnx file with open sizes")
    add(
        "--parts",
        nargs="+",
        choices=_PARTS,
        default=list(_PARTS),
        help="default: all; the last two need no GPU",
    )
    add("--precision", choices=("fp32", "fp16"), default="fp16", help="default: %(default)s")
    add("--exporter", choices=EXPORTERS, default=EXPORTERS[0], help="how zoo models are exported")
    add(
        "--attention",
        choices=ATTENTIONS,
        default=ATTENTIONS[0],
        help="how the zoo's transformers compute attention when exported",
    )
    add_dim_argument(parser)
    add("--gpu", choices=GPU_NAMES, help="the GPU to count variants for (default: this machine's)")
    add("--soak-runs", type=positive_integer, default=100_000, help="default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="write the results here, as they come")


def _run(args: argparse.Namespace) -> int:
    from ..bundles.compiling import compile_model, dry_run
    from ..graph_rewrites import load_model
    from ..models.bench.serving.suite import (
        ServingBenchmark,
        format_serving_results,
        run_serving_benchmark,
    )
    from ..models.validate.requests import Request
    from ..models.workers.run import Settings
    from ..session.inference_session import InferenceSession

    models = [find_model(name, seeded=True) for name in dict.fromkeys(args.models)]
    for index, model in enumerate(models):
        if isinstance(model, ZooModel):
            if model.architecture.is_transformer:
                models[index] = replace(model, attention=args.attention)
        elif args.json and args.json.resolve() == model.resolve():
            raise ValueError(f"--json would overwrite the model {args.json}")
        else:
            load_model(model)  # A bad file should not wait behind minutes of other work.
    benchmark = ServingBenchmark(
        [Request(each, args.precision, dims=args.dim, exporter=args.exporter) for each in models],
        args.parts,
        gpu=args.gpu,
        soak_runs=args.soak_runs,
        session_class=InferenceSession,
        compile_model=compile_model,
        dry_run=dry_run,
    )
    results = run_serving_benchmark(benchmark, Settings(args.json))
    print(format_serving_results(results))
    return int(bool(results["failures"]))
