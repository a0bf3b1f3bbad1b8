"""What the workers do. They share the machine, except while they time something."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

from .... import ep
from ....ep.bridge.answers import Recording
from ....ep.cuda.runtime import CPU_PROVIDER, CUDA_PROVIDER
from ....ep.tuning import tuner
from ....ep.tuning.profiles import likeness
from ....graph_rewrites import rewrite_model
from ...sessions import check_that_kernels_ran, open_session
from ...validate.accuracy import relative_error
from ...validate.precisions import save_beside_weights
from ...workers.turns import Need, holding, in_background, wait_for
from ...zoo.decoders import served_decoder
from ..models.contenders import Contender
from ..models.measure import WARM_UP_RUNS, refuse_if_wrong, sharing_gpu, summary_of, time_runs
from ..results import Figures
from ..serving.machine import keep_until_weighed, outlast_background, take_machine
from .runners import Answer, BoundDecoder, CompiledDecoder, EagerDecoder
from .workloads import Workload

_BACKGROUND_SECONDS = 30
_TRACED_STEPS = 9


@dataclass(frozen=True)
class Trial:
    workload: Workload
    folder: Path
    device: str
    session_class: Callable[..., ort.InferenceSession]

    @property
    def original(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def rewritten(self) -> Path:
        return self.folder / "model.triton.onnx"

    def make_model(self) -> Figures:
        """Also counts the bytes that a step must read, which leaves out the tables of rows."""
        model = served_decoder(self.workload.shape, self.workload.capacity, self.workload.bits)
        products = (node for node in model.graph if node.op_type.startswith("MatMul"))
        weights = (value.const_value for node in products for value in node.inputs if value)
        weight_bytes = sum(weight.nbytes for weight in weights if weight is not None)
        save_beside_weights(model, self.original)
        return {"bytes": weight_bytes + self.workload.cache_bytes}

    def make_reference(self) -> Answer:
        wait_for(Need.SHARED_GPU)
        decoder = EagerDecoder(self.workload, self.original, "float32", self.device)
        decoder.load(self.workload.tokens())
        decoder.run()
        return decoder.answer()

    def rewrite(self) -> Figures:
        """It runs too, so that the contenders find their kernels in the cache."""
        report = rewrite_model(self.original, self.rewritten).report
        with sharing_gpu(self.device):
            decoder = self._open_ours({})
            decoder.run()
        before = ep.launch_count()
        decoder.run()
        left = Counter(node.op_type for node in report.left_alone)
        return {"launches": ep.launch_count() - before, "left": dict(left.most_common())}

    def tune(self) -> None:
        nodes = self._recorded_nodes()
        in_background(tuner.compiled_contests, nodes)
        with holding(Need.WHOLE_GPU):
            ep.tune(nodes)

    def time(self, contender: Contender, reference: Answer, runs: int) -> Figures:
        decoder = self._warmed_up(contender)
        take_machine()
        seconds = time_runs(decoder.run, runs)
        keep_until_weighed(decoder)
        refuse_if_wrong(error := max(map(relative_error, decoder.answer(), reference)))
        return summary_of(seconds) | {"error": error}

    def time_nodes(self) -> Figures:
        """Each on its own. Layers that are alike are timed once."""
        alike: dict[str, list] = {}
        for name, call in self._recorded_nodes():
            alike.setdefault(likeness(call), []).append((name, call))
        take_machine()
        profiles = ep.profile([first for first, *_ in alike.values()])
        pairs = zip(profiles, alike.values(), strict=True)
        return {"nodes": [asdict(profile) | {"count": len(nodes)} for profile, nodes in pairs]}

    def trace(self, contender: Contender) -> Figures:
        """What the GPU does in a step, as the profiler sees it."""
        from torch.profiler import ProfilerActivity, profile

        decoder = self._warmed_up(contender)
        take_machine()
        time_runs(decoder.run, 1)
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            for _ in range(_TRACED_STEPS + 2):
                decoder.run()
        events = (event for event in profiler.events() if event.device_type.name == "CUDA")
        spans = [(event.time_range.start, event.time_range.end, event.name) for event in events]
        return {"kernels": kernels_of_a_step(spans, _TRACED_STEPS)}

    def _warmed_up(self, contender: Contender) -> BoundDecoder | EagerDecoder:
        """Decoys prove that later runs wrote the answer, and that a graph follows the length."""
        decoder: BoundDecoder | EagerDecoder
        with sharing_gpu(self.device):
            if contender.runtime == "torch":
                decoder = CompiledDecoder(self.workload, self.original, self.device)
            elif contender.runtime == "ours":
                decoder = self._open_ours(dict(contender.cuda_options))
            else:
                stock = open_session(
                    self.original, self.device, cuda_options=contender.cuda_options
                )
                decoder = BoundDecoder(stock, self.workload, self.device)
            for _ in range(WARM_UP_RUNS):
                decoder.run()
            decoder.load(self.workload.tokens())
        if contender.runtime == "ours":
            check_that_kernels_ran()
            with holding(Need.CPU):
                outlast_background(lambda: None, _BACKGROUND_SECONDS)
        return decoder

    def _recorded_nodes(self) -> Recording:
        with sharing_gpu(self.device):
            decoder = self._open_ours({})
            with ep.record_nodes() as nodes:
                decoder.run()
        return nodes

    def _open_ours(self, cuda_options: dict[str, str]) -> BoundDecoder:
        provider = CUDA_PROVIDER if self.device == "cuda" else CPU_PROVIDER
        options = cuda_options if self.device == "cuda" else {}
        session = self.session_class(self.rewritten, providers=[(provider, options)])
        if (granted := session.get_providers()[0]) != provider:
            raise RuntimeError(f"asked ONNX Runtime for {provider} and got {granted}")
        return BoundDecoder(session, self.workload, self.device)


def kernels_of_a_step(spans: list[tuple[float, float, str]], steps: int) -> list[Figures]:
    """From the start, the end and the name of launches that end in so many equal steps.

    Launches overlap, so each is charged the time from the end of the one before it to its own.
    """
    spans = sorted(spans, key=lambda span: span[1])
    names = [name for *_, name in spans]
    counts = range(len(spans) // steps, 0, -1)
    if not (count := next((n for n in counts if names[-n * steps :] == names[-n:] * steps), 0)):
        raise RuntimeError(f"the profiler saw {len(spans)} launches, and no equal steps among them")
    starts, ends = np.array([span[:2] for span in spans[-count * steps :]]).T.reshape(2, steps, -1)
    times = np.median(np.diff(ends, prepend=starts[:, :1]), axis=0).tolist()
    return [{"name": name, "us": us} for name, us in zip(names[-count:], times, strict=True)]
