"""Run models whose custom nodes were added by hand."""

from pathlib import Path

from ort_triton import ep

from .sessions import open_session

ROOT = Path(__file__).parents[2]


def run_kernels(model, feed):
    """The outputs of a stock session with the library, once it is shown to launch a kernel."""
    before = ep.launch_count()
    outputs = open_session(model).run(None, feed)
    assert ep.launch_count() > before or not any(output.size for output in outputs)
    return outputs
