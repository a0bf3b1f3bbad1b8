"""Reads a cubin's machine code, to find races that no run is sure to show."""

import re
import subprocess
import tempfile

from triton import knobs

_LINE = re.compile(r"^(\.L\w+):|^\s*/\*\w+\*/\s+(@!?\w+ )?([\w.]+) ?([^;]*);", re.MULTILINE)
_WIDTHS = {"64": 2, "WIDE": 2, "CS2R": 2, "128": 4}


def _printed(cubin, *command):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([*command, file.name], text=True)


def stack_bytes(cubin):
    """For each thread. Only ptxas spills, so the PTX does not show it."""
    usage = _printed(cubin, knobs.nvidia.cuobjdump.path, "-res-usage")
    return int(re.search(r"STACK:(\d+)", usage)[1])


def overwritten_factors(cubin):
    """The instructions that write a register which a warpgroup's product may still be reading."""
    lines = _LINE.findall(_printed(cubin, knobs.nvidia.nvdisasm.path, "-c"))
    labels = {label: at for at, (label, *_) in enumerate(lines) if label}
    # Each path carries the registers of its unfinished groups of products. The last is still open.
    paths, seen, found = [(0, (frozenset(),))], set(), set()
    while paths:
        at, groups = state = paths.pop()
        if state in seen or at == len(lines):
            continue
        seen.add(state)
        _, guard, operation, rest = lines[at]
        operands = rest.strip().split(", ")
        if _written(operation, operands) & frozenset().union(*groups):
            found.add(f"{operation} {rest}")
        if "GMMA" in operation:
            groups = (*groups[:-1], groups[-1] | _registers(operands[1], 4))
            groups += (frozenset(),) * (operands[-1] == "gsb0")
        elif operation.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        if operation.startswith("BRA"):
            paths.append((labels[re.search(r"\.L\w+", rest)[0]], groups))
        if guard or len(operands) > 1 or operation not in ("BRA", "EXIT"):
            paths.append((at + 1, groups))
    return sorted(found)


def _written(operation, operands):
    parts = operation.split(".")
    width = max(_WIDTHS.get(part, 1) for part in parts)
    if parts[0] == "LDSM" and parts[-1] in ("2", "4"):
        width = int(parts[-1])
    # A predicate that it also writes comes first.
    first = operands[1] if parts[0] in ("SHFL", "LOP3") and operands[0][0] == "P" else operands[0]
    return _registers(first, width)


def _registers(operand, count):
    match = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(match[1]), int(match[1]) + count) if match else ())
