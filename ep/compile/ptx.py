"""Reads PTX as far as is needed to follow its asynchronous products (wgmma)."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_LABEL = ":"
"""The opcode of a label, whose operand is its name."""
_COMMENT = re.compile(r'(?P<string>"[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
GUARD = r"(?P<guard>@\s*!?\s*[\w$%]+\s+)?"
_STATEMENT = re.compile(
    rf"""\.[^;\n]*                            # a directive
    | (?P<label>[\w$%]+) \s* :(?!:)
    | {GUARD} (?P<opcode>[a-z][\w.:]*) (?P<operands>[^;]*) ;""",
    re.VERBOSE,
)
_FUNCTION = re.compile(r"^(?=[. \t\w]*\.(?:entry|func)\b)", re.MULTILINE)
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_REGISTER = re.compile(r"(?<!\w)[%$_a-zA-Z][\w$]*")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: tuple[str, ...] = ()
    is_guarded: bool = False

    def registers(self, first: int = 0, end: int | None = None) -> frozenset[str]:
        """Those in a range of the operands. An instruction writes only to its first."""
        return frozenset(_REGISTER.findall(" ".join(self.operands[first:end])))

    @property
    def is_branch(self) -> bool:
        return self.opcode.partition(".")[0] == "bra"

    @property
    def leaves_sight(self) -> bool:
        """Whether control may go where `while_running` cannot follow."""
        return self.opcode.partition(".")[0] in ("brx", "call", "ret", "exit")

    @property
    def is_barrier(self) -> bool:
        return self.opcode.partition(".")[0] in ("bar", "barrier", "mbarrier")

    @property
    def is_product(self) -> bool:
        """Its operands are the accumulator, and then the two factors."""
        return self.opcode.startswith("wgmma.mma")

    @property
    def multiplies_registers(self) -> bool:
        return self.is_product and self.operands[1].startswith("{")

    @property
    def is_wait(self) -> bool:
        return self.opcode.startswith("wgmma.wait_group")

    @property
    def is_full_wait(self) -> bool:
        return self.is_wait and not self.is_guarded and self.operands == ("0",)


def without_comments(ptx: str) -> str:
    return _COMMENT.sub(lambda found: found["string"] or " ", ptx)


def functions_of(ptx: str) -> list[str]:
    """The text, cut before each function. Each has registers of its own, under the same names."""
    return _FUNCTION.split(ptx)


def instructions_of(ptx: str) -> Iterator[Instruction]:
    for found in _STATEMENT.finditer(without_comments(ptx)):
        if found["label"]:
            yield Instruction(_LABEL, (found["label"],))
        elif found["opcode"]:
            operands = tuple(map(str.strip, _OPERAND.findall(found["operands"])))
            yield Instruction(found["opcode"], operands, bool(found["guard"]))


def loop_heads(program: Sequence[Instruction]) -> set[Instruction]:
    """The labels that a later branch goes back to."""
    seen, heads = set(), set()
    for instruction in program:
        seen.add(instruction)
        if instruction.is_branch and (label := Instruction(_LABEL, instruction.operands)) in seen:
            heads.add(label)
    return heads


def while_running(program: Sequence[Instruction], product: int) -> Iterator[Instruction]:
    """Each instruction on any path from the product at this position to a full wait."""
    waiting, seen = [product + 1], {len(program)}
    while waiting:
        if (at := waiting.pop()) in seen or (instruction := program[at]).is_full_wait:
            continue
        seen.add(at)
        yield instruction
        if instruction.is_branch:  # Inline assembly may repeat a label, so all of them count.
            target = Instruction(_LABEL, instruction.operands)
            waiting += (place for place, other in enumerate(program) if other == target)
        if instruction.is_guarded or not instruction.is_branch:
            waiting.append(at + 1)
