"""The `ort-triton` command."""

from __future__ import annotations

import argparse
import functools
import json
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from .. import __version__
from ..drop_in.users_code import import_source
from ..ep.cuda.devices import Mode, execution_mode
from ..ep.cuda.targets import GPU_NAMES
from ..models.feeds import Feeds, describe_shapes, random_feeds, stored_feeds
from ..ops.files import replacing
from .decode_benchmark import add_decode_benchmark
from .model_commands import add_commands
from .program_benchmark import add_program_benchmark
from .reports import check_reports
from .run import add_run_command
from .size_options import add_bundle_arguments, add_repeatable, add_shape_arguments, bundle_sizes

_EXPLAINED = (ValueError, OSError, RuntimeError, MemoryError)
"""Their messages are meant for users. Any other error is a bug, and keeps its traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            check_reports(args)
            for source in vars(args).get("imports", ()):
                import_source(source, Path.cwd())
            return args.run(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        # ORT's exceptions share no base class.
        from_ort = type(error).__module__.startswith("onnxruntime")
        if not from_ort and not isinstance(error, _EXPLAINED):
            raise
        print(f"ort-triton: {str(error).strip() or type(error).__name__}", file=sys.stderr)
        return 1


def _show_warning(message: Warning | str, *place: Any, **more: Any) -> None:
    print(f"ort-triton: warning: {message}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a later release adds an option like it.
    strict_parser: Any = functools.partial(argparse.ArgumentParser, allow_abbrev=False)
    parser = strict_parser(
        "ort-triton", description="Run ONNX models on fused Triton kernels inside ONNX Runtime."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=strict_parser)

    add_run_command(commands)

    rewrite = commands.add_parser("rewrite", help="fuse a model's nodes and save the result")
    _add_model_arguments(rewrite)
    rewrite.add_argument("-o", "--output", type=Path, help="default: MODEL.triton.onnx")
    rewrite.add_argument(
        "--dump-dir", type=Path, metavar="FOLDER", help="write the graph after each pass, as text"
    )
    _add_import_argument(rewrite)
    rewrite.set_defaults(run=_rewrite)

    tune = commands.add_parser("tune", help="find and cache the fastest kernels for this GPU")
    _add_model_arguments(tune)
    add_shape_arguments(tune)
    _add_import_argument(tune)
    tune.add_argument(
        "--compare-all", action="store_true", help="check every candidate's output, not only two"
    )
    tune.set_defaults(run=_tune)

    profile = commands.add_parser("profile", help="show where a model's time goes, node by node")
    _add_model_arguments(profile)
    add_shape_arguments(profile)
    profile.add_argument("--inputs", type=Path, metavar="FILE.npz", help="real inputs")
    profile.add_argument("--trace", type=Path, metavar="FILE", help="default: MODEL.trace.json")
    _add_import_argument(profile)
    profile.set_defaults(run=_profile)

    bundle = commands.add_parser("compile", help="write a folder that runs without Python")
    _add_model_arguments(bundle, "an .onnx file, or a model folder of onnxruntime-genai")
    bundle.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    add_bundle_arguments(bundle)
    bundle.add_argument("--gpu", help=f"one of {', '.join(GPU_NAMES)} (default: this machine's)")
    _add_import_argument(bundle)
    bundle.set_defaults(run=_compile)

    doctor = commands.add_parser("doctor", help="check the driver, GPU, packages and cache")
    doctor.set_defaults(run=_doctor)

    add_commands(commands)
    add_program_benchmark(commands)
    add_decode_benchmark(commands)
    return parser


def _add_model_arguments(parser: argparse.ArgumentParser, model: str = "an .onnx file") -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help=model)
    parser.add_argument("--precision", choices=["fp16"], help="compute an fp32 model in fp16")
    parser.add_argument(
        "--initializers-as-constants",
        action="store_true",
        help="treat initializers that are listed as inputs as constants",
    )
    summary = "real inputs, which show the values that do not fit fp16"
    add_repeatable(parser, "--sample-inputs", "FILE.npz", summary, type=Path)
    summary = "a node's name, which may have wildcards, to leave out of fp16"
    add_repeatable(parser, "--keep-fp32", "NODE", summary)


def _rewrite_options(args: argparse.Namespace) -> dict[str, Any]:
    names = "precision", "initializers_as_constants", "keep_fp32"
    return {name: getattr(args, name) for name in names} | {"sample_inputs": _samples(args)}


def _samples(args: argparse.Namespace) -> list[Feeds]:
    if not args.sample_inputs:
        return []
    model = _declared(args.model)
    return [stored_feeds(model, path) for path in args.sample_inputs]


def _declared(path: Path) -> onnx.ModelProto:
    from ..graph_rewrites import load_model

    load_model(path)  # It says plainly what is wrong with a file.
    return onnx.load(path, format="protobuf", load_external_data=False)


def _add_import_argument(parser: argparse.ArgumentParser) -> None:
    summary = "run this Python code first, to register your own ops and patterns"
    add_repeatable(parser, "--import", "FILE_OR_MODULE", summary, dest="imports")


def _rewrite(args: argparse.Namespace) -> int:
    from ..graph_rewrites import rewrite_model

    output = args.output or args.model.parent / f"{args.model.stem}.triton.onnx"
    result = rewrite_model(args.model, output, dump_dir=args.dump_dir, **_rewrite_options(args))
    print(f"{result.report}\nWrote {output}")
    return 0


def _tune(args: argparse.Namespace) -> int:
    from ..ep.compile import cache
    from ..tuning import open_for_tuning, tune_sessions

    started = time.perf_counter()
    sessions = open_for_tuning(args.model, **_rewrite_options(args))
    model = _declared(args.model)
    # A model whose batch is fixed has the same shapes for each.
    made_up = (random_feeds(model, args.dim, n, args.shape, in_place=True) for n in args.batch)
    for shapes, feeds in {describe_shapes(feeds): feeds for feeds in made_up}.items():
        results = tune_sessions(sessions, feeds, args.compare_all)
        before = sum(result.default_seconds for result in results) * 1e6
        after = sum(result.seconds for result in results) * 1e6
        print(
            f"{shapes}: {len(results)} distinct nodes tuned, "
            f"from {before:.0f} us to {after:.0f} us in all"
        )
    print(f"Took {time.perf_counter() - started:.0f} s. The winners are in {cache.folder()}")
    return 0


def _profile(args: argparse.Namespace) -> int:
    if execution_mode() is not Mode.CUDA:
        raise RuntimeError("a profile times kernels on an NVIDIA GPU, and this process has none")
    if len(args.batch) > 1:
        raise ValueError("a profile is of one batch size")
    from ..models.profile.measure import profile_model
    from ..models.profile.report import format_profile, trace_of

    model = _declared(args.model)
    if args.inputs:
        feeds = stored_feeds(model, args.inputs)
    else:
        feeds = random_feeds(model, args.dim, args.batch[0], args.shape, in_place=True)
    profile = profile_model(args.model, feeds, **_rewrite_options(args))
    print(f"{describe_shapes(feeds)}\n{format_profile(profile)}")
    with replacing(trace := args.trace or args.model.with_suffix(".trace.json")) as draft:
        draft.write_text(json.dumps(trace_of(profile)))
    print(f"\nWrote {trace}, which https://ui.perfetto.dev opens")
    return 0


def _compile(args: argparse.Namespace) -> int:
    from ..bundles.compiling import compile_model
    from ..graph_rewrites.report import printable

    options = bundle_sizes(args) | _rewrite_options(args)
    manifest = compile_model(args.model, args.output, gpu=args.gpu, **options)
    print(
        f"Wrote {args.output} for {manifest['gpu']['name']}: {manifest['plans']} plans and "
        f"{manifest['kernels']} kernels for {printable(manifest['shapes'])}"
    )
    return 0


def _doctor(args: argparse.Namespace) -> int:
    from .doctor import run_doctor

    return run_doctor()
