"""How much GPU memory is in use, read from the driver without a CUDA context."""

from __future__ import annotations

import sys
from collections import Counter
from contextlib import suppress


class Gauge:
    def __init__(self) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml = pynvml
        count = pynvml.nvmlDeviceGetCount()
        self._cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(count)]
        self.in_all()

    def by_process(self) -> Counter[int]:
        """The bytes of each process id."""
        uses: Counter[int] = Counter()
        for card in self._cards:
            with suppress(self._nvml.NVMLError):
                for process in self._nvml.nvmlDeviceGetComputeRunningProcesses(card):
                    uses[process.pid] += process.usedGpuMemory or 0
        return uses

    def in_all(self) -> int:
        return sum(self._nvml.nvmlDeviceGetMemoryInfo(card).used for card in self._cards)


def open_gauge() -> Gauge | None:
    try:
        return Gauge()
    except Exception as error:  # The library may be missing, and with it its error's type.
        print(f"GPU memory is not measured: it needs nvidia-ml-py ({error}).", file=sys.stderr)
        return None
