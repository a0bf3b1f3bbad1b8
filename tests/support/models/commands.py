"""Run the commands of `ort_triton.models`, and make files to run them on."""

import argparse

import onnx

from ort_triton.cli.model_commands import add_commands
from ort_triton.models.demo import small_resnet


def run_command(*arguments):
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    args = parser.parse_args(list(map(str, arguments)))
    return args.run(args)


def small_resnet_file(folder):
    path = folder / "small résnet.onnx"
    onnx.save(small_resnet(), path)
    return path
