"""Keeps PTX clear of four things that Triton and its assembler get wrong.

All give wrong answers silently, in users' kernels as in ours. A paired operation that survives its
repair is refused, and a race that does is spelled in a slower way that is always right.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from .ptx import (
    GUARD,
    Instruction,
    functions_of,
    instructions_of,
    loop_heads,
    while_running,
    without_comments,
)

REVISION = 7
"""Part of a kernel's key. Raise it with each new repair, to reach kernels that are cached."""

_RIGHT_ON_CONSTANTS = (13, 3)
_PAIRED_TYPE = re.compile(r"\.[su]16x2\b")
_PAIRED = re.compile(
    rf"""{GUARD} \b(?P<operation>add|min|max) (?P<relu>\.relu)? \.(?P<type>[su]16)x2
    \s+ (?P<result>[\w$%]+) \s*, (?P<left>[^,;]+) , (?P<right>[^,;]+) ;""",
    re.VERBOSE,
)
_UNPAIRED = """{{
    .reg .b16 $half<4>;
    .reg .b32 $pair<2>;
    mov.b32 $pair1, {right};
    mov.b32 $pair0, {left};
    mov.b32 {{$half0, $half1}}, $pair0;
    mov.b32 {{$half2, $half3}}, $pair1;
    {operation}.{type} $half0, $half0, $half2;
    {operation}.{type} $half1, $half1, $half3;
    {clamp}
    {guard}mov.b32 {result}, {{$half0, $half1}};
    }}"""
_CLAMP = "max.s16 $half0, $half0, 0; max.s16 $half1, $half1, 0;"

_MOVE = re.compile(r"\bmov\.b32\s+(?P<target>[\w$%]+)\s*,\s*(?P<source>[-\w$%]+)\s*;")
_LITERAL = re.compile(r"-?\d\w*")

_ADDRESS = re.compile(r"\bbfe\.u32\s+(%r\d+), %r\d+, 4, 14;")
_WIDENED = re.compile(r"\bcvt\.u64\.u32\s+(%rd\d+), (%r\d+);")
_DESCRIPTOR = re.compile(r"\b(or\.b64|add\.s64)\s+(%rd\d+), (%rd\d+), (-?\d+);")
_IN_HALVES = """{{
    .reg .b32 $low;
    cvt.u32.u64 $low, {base};
    {operation} $low, $low, {low};
    mov.b64 {result}, {{$low, {high}}};
    }}"""

_PARTIAL_WAIT = re.compile(r"\s*wgmma\.wait_group\S* [1-9]\d*;\s*")
_FULL_WAIT = "wgmma.wait_group.sync.aligned 0;"
_COMMIT = re.compile(r"wgmma\.commit_group[^;]*;")
_FACTOR_IN_REGISTERS = re.compile(r"wgmma\.mma[^;]*\}\s*,\s*\{")
_BARRIER = re.compile(r"\b(bar|barrier|mbarrier)\.")
_END_OF_BLOCK = re.compile(r"\$L__BB\w+[:;]|\b(ret|exit);")


class UnrepairableError(ValueError):
    pass


def repaired(ptx: str, ptxas: tuple[int, ...] = (12, 8)) -> str:
    """The same program, spelled so that this version of ptxas assembles it correctly."""
    if ptxas < _RIGHT_ON_CONSTANTS:
        functions = functions_of(_unpair(ptx))
        ptx = "".join(_separate_descriptors(_start_as_floats(each)) for each in functions)
    return _protect_factors(ptx)


def _unpair(ptx: str) -> str:
    """Do each paired 16-bit integer operation as two.

    LLVM narrows small index arithmetic and packs it in pairs. When half of a pair is undefined,
    ptxas drops the constant from the other half: `add.s16x2 d, a, 63` adds 0.
    """
    if not _PAIRED_TYPE.search(ptx) or not _PAIRED_TYPE.search(code := without_comments(ptx)):
        return ptx

    def in_halves(found: re.Match[str]) -> str:
        parts = found.groupdict("")
        return _UNPAIRED.format(**parts, clamp=parts["relu"] and _CLAMP)

    ptx = _PAIRED.sub(in_halves, code)
    for instruction in instructions_of(ptx):
        if _PAIRED_TYPE.search(instruction.opcode):
            raise UnrepairableError(
                f"this ptxas may get {instruction.opcode} wrong: use 32-bit integers, or name "
                "ptxas 13.3 or later in TRITON_PTXAS_PATH (TRITON_PTXAS_BLACKWELL_PATH from sm_100)"
            )
    return ptx


def _start_as_floats(ptx: str) -> str:
    """Give a float accumulator its constant as a float, unless a loop comes between.

    After a `mov.b32`, ptxas takes the product's bits to be that constant still, and drops it.
    """
    program = list(instructions_of(ptx)) if "wgmma.mma" in ptx else []
    heads = loop_heads(program)
    constants: set[str] = set()
    recent: set[str] = set()
    starts: set[str] = set()
    for instruction in program:
        if instruction in heads:
            recent = set()
        elif instruction.opcode == "mov.b32":
            target, source = instruction.operands
            if source in constants or _LITERAL.fullmatch(source):
                constants.add(target)
                recent.add(target)
        elif instruction.is_product and ".f32." in instruction.opcode:
            starts |= recent & instruction.registers(0, 1)

    def as_float(move: re.Match[str]) -> str:
        target, source = move.groups()
        if _LITERAL.fullmatch(source) and not source.startswith("0f"):
            source = f"0f{int(source, 0) % 2**32:08X}"
        return f"mov.f32 {target}, {source};" if target in starts else move[0]

    return _MOVE.sub(as_float, ptx) if starts else ptx


def _separate_descriptors(ptx: str) -> str:
    """Where one address in shared memory has factors of two layouts, describe them in 32 bits.

    A product finds its factor by a descriptor, which is that address plus a 64-bit constant.
    ptxas 12.8 forgets the address once it has made the first layout's descriptors.
    """
    addresses = set(_ADDRESS.findall(ptx))
    bases = {wide for wide, narrow in _WIDENED.findall(ptx) if narrow in addresses}
    layouts = defaultdict(set)
    for _, _, base, constant in _DESCRIPTOR.findall(ptx):
        if base in bases:
            layouts[base].add(int(constant) % 2**64 >> 16)
    if not (shared := {base for base, each in layouts.items() if len(each) > 1}):
        return ptx
    # Only a register that is written once is sure to hold a bare address.
    writes = Counter(name for each in instructions_of(ptx) for name in each.registers(0, 1))

    def in_halves(found: re.Match[str]) -> str:
        operation, result, base, constant = found.groups()
        high, low = divmod(int(constant) % 2**64, 2**32)
        if base not in shared or writes[base] > 1 or low + 2**14 > 2**32:
            return found[0]
        operation = operation.replace("64", "32")
        return _IN_HALVES.format(operation=operation, result=result, base=base, low=low, high=high)

    return _DESCRIPTOR.sub(in_halves, ptx)


def _protect_factors(ptx: str) -> str:
    """Let no product whose first factor is in registers outlast its step of a loop.

    Hopper's products are asynchronous. Triton leaves them running into the next step, which writes
    the new factor too soon and so spoils a few results in some runs. Triton 3.6 does that under
    any assembler. Waiting for every product at once is always right, but forgoes all overlap.
    """
    if not _FACTOR_IN_REGISTERS.search(ptx):
        return ptx
    moved = _with_one_wait_for_each_step(ptx)
    program = list(instructions_of(moved))
    if _factors_outlast_their_products(program) and (moved == ptx or _waits_suffice(program)):
        return moved
    return _COMMIT.sub(rf"\g<0> {_FULL_WAIT}", ptx)


def _with_one_wait_for_each_step(ptx: str) -> str:
    """Replace the partial waits after products from registers by a full one between two steps.

    A step ends with its basic block or, if the loop is unrolled, at a product after a barrier.
    """
    lines = []
    from_registers = wait_is_due = past_barrier = False
    for line in ptx.split("\n"):
        starts_product = "wgmma.fence" in line or "wgmma.mma" in line
        if wait_is_due and (_END_OF_BLOCK.search(line) or (starts_product and past_barrier)):
            lines.append(_FULL_WAIT)
            wait_is_due = False
        if "wgmma.mma" in line:
            from_registers = bool(_FACTOR_IN_REGISTERS.search(line))
        if from_registers and _PARTIAL_WAIT.fullmatch(line):
            wait_is_due, past_barrier = True, False
            continue
        wait_is_due &= _FULL_WAIT not in line
        past_barrier |= bool(_BARRIER.search(line))
        lines.append(line)
    return "\n".join(lines)


def _factors_outlast_their_products(program: Sequence[Instruction]) -> bool:
    """Whether on every path a full wait, and no other, comes before a factor is written again."""
    for at, product in enumerate(program):
        if product.multiplies_registers:
            factor = product.registers(1, 2)
            for other in while_running(program, at):
                if other.is_wait or other.leaves_sight or factor & other.registers(0, 1):
                    return False
    return True


def _waits_suffice(program: Sequence[Instruction]) -> bool:
    """Whether nothing relied on a partial wait, so that the full ones are enough.

    Between a product and the next full wait there must be no jump, so that reading in
    order sees every path, and no use of the accumulator except by further products. Triton refills
    a buffer in shared memory a step after it was read, and behind a barrier. So the products that
    run together must be those of one step: with no barrier among them, and the same accumulators
    in each group.
    """
    accumulators: set[str] = set()
    group: set[str] = set()
    groups: set[frozenset[str]] = set()
    past_barrier = False
    for instruction in program:
        if instruction.is_full_wait:
            accumulators, group, groups, past_barrier = set(), set(), set(), False
        elif instruction.is_product:
            if past_barrier or accumulators & instruction.registers(1):
                return False
            group |= instruction.registers(0, 1)
            accumulators |= group
        elif accumulators:
            if instruction.opcode.startswith("wgmma.commit_group") and group:
                groups.add(frozenset(group))
                group = set()
            past_barrier |= instruction.is_barrier
            jumps = instruction.is_branch or instruction.leaves_sight
            if jumps or len(groups) > 1 or accumulators & instruction.registers():
                return False
    return True
