"""The validation, benchmark and demo commands. Frameworks are imported only when one runs."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..ep.cuda.targets import GPU_NAMES
from ..models.bench.models.contenders import (
    CONTENDERS,
    FOR_THE_FIELD,
    FOR_THE_ZOO,
    TORCH_AUTOTUNED,
    Contender,
    choose,
)
from ..models.zoo.architectures import ARCHITECTURES, EVERYDAY, FIELD, HELD_OUT, ZOO
from ..models.zoo.catalog import ATTENTIONS, DYNAMIC, QUANTIZATIONS, ZooModel, find_model
from ..models.zoo.export import EXPORTERS
from .reports import check_reports
from .size_options import add_range_arguments, add_repeatable, add_shape_arguments, positive_integer

if TYPE_CHECKING:
    from ..models.bench.serving.suite import Group
    from ..models.validate.requests import Request

_PRECISIONS = ("fp32", "fp16")
_PARTS = ("start", "shapes", "calls", "bundle", "soak", "variants", "rewriting")
_ATTENTION_HELP = "how the zoo's transformers compute attention when exported"
_MOST_JOBS = 16
_GROUPS = {"field": tuple(FIELD), "held-out": tuple(HELD_OUT), "everyday": EVERYDAY}


class _Defaults(NamedTuple):
    models: list[str]
    precision: str
    batches: tuple[int, ...]


_VALIDATE = _Defaults(list(ZOO), "fp32", (1, 3))
_BENCH = _Defaults(["resnet50"], "fp16", (1, 32))


def add_commands(subparsers: argparse._SubParsersAction) -> None:
    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=f"{summary}.")

    demo = command("demo", "classify a photograph with ResNet-18, before and after rewriting")
    demo.add_argument("--precision", choices=_PRECISIONS, default="fp32")
    demo.add_argument(
        "--weights", type=Path, metavar="FILE", help="timm's resnet18 weights, as safetensors"
    )
    demo.set_defaults(run=_demo)

    validate = command("validate", "check rewritten models against the originals")
    _add_model_arguments(validate, "every zoo model", _VALIDATE)
    add_run_arguments(validate, cores_per_job=2)
    validate.add_argument(
        "--convert",
        action="store_true",
        help="get a zoo model's fp16 from its fp32 export, as for a file, and not from PyTorch",
    )
    validate.add_argument(
        "--rewritten", type=Path, metavar="FILE", help="check this file, and not a fresh rewrite"
    )
    validate.set_defaults(run=_validate)

    bench = command("bench", "time models beside stock ONNX Runtime and torch.compile")
    _add_suite_arguments(bench)
    add_run_arguments(bench, cores_per_job=1)
    _add_bench_arguments(bench)
    bench.set_defaults(run=_bench)

    ops = command("bench-ops", "time single ops beside ONNX Runtime's or PyTorch's kernels")
    ops.add_argument("--only", default="", metavar="PATTERN", help="a regular expression for names")
    ops.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    ops.set_defaults(run=_bench_ops)

    summary = "time start-up, new shapes, run() and bundles, and watch memory over many runs"
    serving = command("bench-serving", summary)
    _add_served_arguments(serving)
    add_run_arguments(serving, cores_per_job=1)
    _add_serving_arguments(serving)
    serving.set_defaults(run=_bench_serving)


def _add_model_arguments(
    parser: argparse.ArgumentParser, default_models: str, defaults: _Defaults
) -> None:
    add = parser.add_argument
    models_help = f"an .onnx file or one of {', '.join(ZOO)} (default: {default_models})"
    for group in ("field", "held-out"):
        models_help += f"; `{group}` or one of its models, {', '.join(_GROUPS[group])}"
    models_help += "; bert@512 also gives a sequence length"
    models_help += f"; resnet50:qdq quantises it, in one of {', '.join([*QUANTIZATIONS, DYNAMIC])}"
    add("models", nargs="*", metavar="MODEL", help=models_help)
    add("--precision", nargs="+", choices=_PRECISIONS, help=f"default: {defaults.precision}")
    add_shape_arguments(parser, f"{list(defaults.batches)}, or a field or held-out model's own")
    add(
        "--inputs",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="sets of inputs as .npz files, to use in place of made-up ones",
    )
    add("--attention", nargs="+", choices=ATTENTIONS, default=[ATTENTIONS[0]], help=_ATTENTION_HELP)
    add("--seeded", action="store_true", help="use seeded weights even where trained ones exist")
    add("--exporter", choices=EXPORTERS, default=EXPORTERS[0], help="how zoo models are exported")


def add_run_arguments(parser: argparse.ArgumentParser, cores_per_job: int) -> None:
    add = parser.add_argument
    add("--json", type=Path, metavar="FILE", help="write the results here, as they come")
    add(
        "--jobs",
        type=positive_integer,
        default=max(1, min(_MOST_JOBS, len(os.sched_getaffinity(0)) // cores_per_job)),
        help="how many worker processes may compute at once (default: %(default)s)",
    )
    add("--verbose", action="store_true", help="show all that a failed worker printed")


def _add_suite_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser, "resnet50", _BENCH)
    add = parser.add_argument
    add(
        "--contenders",
        nargs="+",
        choices=[*CONTENDERS, "ort-best"],
        metavar="NAME",
        help=f"any of %(choices)s (default: all but {TORCH_AUTOTUNED}, "
        f"or for the field and the held-out set {', '.join(FOR_THE_FIELD)})",
    )
    add("--nodes", action="store_true", help="also time each fused node against its floor")


def _add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    summary = "more models for the same run, with their own sizes and contenders"
    add_repeatable(parser, "--also", "'MODEL... OPTION...'", summary)
    add_timing_arguments(parser)
    add_limits(parser)
    add("--keep-caches", action="store_true", help="use and fill the usual caches, not empty ones")
    add("--chart", type=Path, metavar="FILE", help="draw the speed-ups, as PNG, SVG or PDF")
    add(
        "--from",
        dest="stored",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="run nothing, and print these stored results as Markdown; --verbose adds every row; "
        "--chart also takes those of bench-serving",
    )


def add_timing_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--runs", type=positive_integer, default=200, help="most timed runs (default: %(default)s)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only rehearses a run")


def add_limits(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--time-limit", type=positive_integer, metavar="SECONDS", help="stop after this long")
    add(
        "--timeout",
        type=positive_integer,
        default=900,
        metavar="SECONDS",
        help="give up on a worker that is silent for this long (default: %(default)s)",
    )


def _add_served_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    models_help = "a model's name, an .onnx file with open sizes, or `everyday` for twelve models"
    add("models", nargs="+", metavar="MODEL", help=models_help)
    parts_help = "default: all; the last two need no GPU"
    add("--parts", nargs="+", choices=_PARTS, default=list(_PARTS), help=parts_help)
    add("--precision", choices=_PRECISIONS, default="fp16", help="default: %(default)s")
    add("--exporter", choices=EXPORTERS, default=EXPORTERS[0], help="how zoo models are exported")
    add("--attention", choices=ATTENTIONS, default=ATTENTIONS[0], help=_ATTENTION_HELP)
    add_range_arguments(parser)
    requests_help = "how many shapes a session gets in `shapes` and `soak` (default: %(default)s)"
    add("--requests", type=positive_integer, default=60, help=requests_help)


def _add_serving_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    summary = "more models for the same run, with their own parts, precision and sizes"
    add_repeatable(parser, "--also", "'MODEL... OPTION...'", summary)
    add("--gpu", choices=GPU_NAMES, help="the GPU to count variants for (default: this machine's)")
    add("--soak-runs", type=positive_integer, default=100_000, help="default: %(default)s")
    add_limits(parser)


def _names(args: argparse.Namespace) -> list[str]:
    return [name for word in args.models for name in _GROUPS.get(word, [word])]


def _find_models(args: argparse.Namespace, default: list[str]) -> list[ZooModel | Path]:
    models: list[ZooModel | Path] = []
    for name in dict.fromkeys(_names(args) or default):
        stem = name.partition(":")[0]
        if stem in ARCHITECTURES and ARCHITECTURES[stem].text and "sequence" in args.dim:
            name = name.replace(stem, f"{stem}@{args.dim['sequence']}", 1)
        model = find_model(name, seeded=args.seeded)
        if isinstance(model, Path) or not model.architecture.is_transformer or model.published:
            models.append(model)
        else:
            models += [replace(model, attention=each) for each in dict.fromkeys(args.attention)]
    for path in args.inputs:
        if not path.is_file():
            raise ValueError(f"--inputs names {path}, which is not a file")
    return models


def _requests(args: argparse.Namespace, defaults: _Defaults) -> list[Request]:
    from ..models.validate.requests import Request

    def batches(model: ZooModel | Path) -> list[Sequence[int]]:
        if isinstance(model, ZooModel) and (own := model.architecture.batch):
            return [[batch] for batch in dict.fromkeys(args.batch or [own])]
        return [args.batch or defaults.batches]

    return [
        Request(model, precision, sizes, args.dim, args.shape, args.inputs, args.exporter)
        for model in _find_models(args, defaults.models)
        for precision in args.precision or [defaults.precision]
        for sizes in batches(model)
    ]


def _validate(args: argparse.Namespace) -> int:
    from ..models.validate.suite import format_rows, validate_all
    from ..models.workers.run import Settings

    requests = [
        replace(request, convert=args.convert, rewritten=args.rewritten)
        for request in _requests(args, _VALIDATE)
    ]
    if args.rewritten and len(requests) > 1:
        raise ValueError("--rewritten goes with one model and one precision")
    rows = validate_all(
        requests, Settings(args.json, args.jobs, timeout=None, verbose=args.verbose)
    )
    print(format_rows(rows))
    return int(any(row.problem for row in rows))


def _bench(args: argparse.Namespace) -> int:
    from ..models.bench.models.chart import draw_chart
    from ..models.bench.models.report import format_markdown, summarise
    from ..models.bench.models.standings import has_failed
    from ..models.bench.models.stored import SERVING, load_stored

    if args.stored:
        runs = load_stored(args.stored, _names(args), args.precision, serving=bool(args.chart))
        formats = [format_markdown, *[summarise] * args.verbose]
        print("\n\n".join(each(run) for run in runs if run.command != SERVING for each in formats))
    else:
        from ..models.bench.models.suite import Method, run_benchmark
        from ..models.workers.run import Settings

        parser = argparse.ArgumentParser("--also", allow_abbrev=False)
        _add_suite_arguments(parser)
        others = _also(args, parser, "seeded", "chart")
        results = run_benchmark(
            [entry for each in (args, *others) for entry in _entries(each)],
            Method(args.device, args.runs, args.keep_caches),
            Settings(args.json, args.jobs, args.timeout, args.time_limit, args.verbose),
        )
        print(summarise(results))
        runs = [results]
    if args.chart:
        draw_chart(runs, args.chart)
    return int(not args.stored and (has_failed(results) or not results.timings))


def _also(
    args: argparse.Namespace, parser: argparse.ArgumentParser, *inherited: str
) -> list[argparse.Namespace]:
    parser.set_defaults(**{name: getattr(args, name) for name in ("json", *inherited)})
    others = [parser.parse_args(shlex.split(text)) for text in args.also]
    for each in others:
        check_reports(each)
    return others


def _entries(args: argparse.Namespace) -> list[tuple[Request, list[Contender]]]:
    requests = _requests(args, _BENCH)
    if args.inputs and any(isinstance(request.model, ZooModel) for request in requests):
        raise ValueError("bench takes --inputs for .onnx files, but not for zoo models")
    usual = (FOR_THE_FIELD if request.fixed_batch else FOR_THE_ZOO for request in requests)
    contenders = (choose(args.contenders or names, args.nodes) for names in usual)
    return list(zip(requests, contenders, strict=True))


def _bench_ops(args: argparse.Namespace) -> int:
    from ..models.bench.ops.cases import cases_matching
    from ..models.bench.ops.suite import format_op_results, run_op_benchmark
    from ..models.sessions import default_device
    from ..models.workers.run import Settings

    cases = cases_matching(args.only)
    if default_device() != "cuda":
        raise RuntimeError("bench-ops needs an NVIDIA GPU, with TRITON_INTERPRET unset")
    results = run_op_benchmark(cases, "cuda", Settings(args.json))
    print(format_op_results(results))
    return int(bool(results.problems()))


def _demo(args: argparse.Namespace) -> int:
    from ..models.demo import run_demo

    model = ZooModel("resnet18", args.weights, "given") if args.weights else find_model("resnet18")
    assert isinstance(model, ZooModel)
    return int(not run_demo(model, args.precision))


def _bench_serving(args: argparse.Namespace) -> int:
    from ..bundles.compiling import compile_model, draft_plans
    from ..models.bench.serving.report import format_serving_results
    from ..models.bench.serving.suite import ServingBenchmark, run_serving_benchmark
    from ..models.workers.run import Settings
    from ..session.inference_session import InferenceSession

    parser = argparse.ArgumentParser("--also", allow_abbrev=False)
    _add_served_arguments(parser)
    others = _also(args, parser, "parts", "precision", "exporter", "attention", "requests")
    benchmark = ServingBenchmark(
        [_served_group(each) for each in (args, *others)],
        gpu=args.gpu,
        soak_runs=args.soak_runs,
        session_class=InferenceSession,
        compile_model=compile_model,
        dry_run=draft_plans,
    )
    settings = Settings(args.json, args.jobs, args.timeout, args.time_limit, args.verbose)
    results = run_serving_benchmark(benchmark, settings)
    print(format_serving_results(results))
    return int(bool(results.problems()))


def _served_group(args: argparse.Namespace) -> Group:
    from ..graph_rewrites import load_model
    from ..models.bench.serving.suite import Group
    from ..models.validate.requests import Request

    models = [find_model(name, seeded=True) for name in dict.fromkeys(_names(args))]
    for index, model in enumerate(models):
        if isinstance(model, ZooModel):
            if model.architecture.is_transformer:
                models[index] = replace(model, attention=args.attention)
        else:
            load_model(model)  # A bad file should not wait behind minutes of other work.
    requests = [Request(each, args.precision, exporter=args.exporter) for each in models]
    return Group(requests, frozenset(args.parts), args.dim, args.shape, args.requests)
