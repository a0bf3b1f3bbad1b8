"""The library's reader of bundles, under AddressSanitizer, on seeded mutations of a real file."""

import json
import os
import random
import re
import subprocess
from collections import Counter

import pytest

from ort_triton.ep.host import wire

from support.bundles import HEADER_BYTES, RELEASE, STAND_INS, build, resealed
from support.hand_made import ROOT

TRIALS = int(os.environ.get("MUTATIONS", "300"))
PLANS = (RELEASE / "bundle" / "plans.bin").read_bytes()
WORDS = [-(2**63), -1, 0, 1, 2, 3, 4, 6, 255, 2**20, 2**32, 2**61, 2**63 - 1]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """`read(contents)` gives a line for each. The sanitizer stops at the first bad access."""
    folder, native = tmp_path_factory.mktemp("reader"), ROOT / "ep" / "native"
    sources = [native / f"{name}.cc" for name in ("bundle", "plan", "cuda_driver")]
    sources += [ROOT / "tests" / "ep" / "bundle" / "read_bundles.cc"]
    (folder / "all.cc").write_text("".join(f'#include "{source}"\n' for source in sources))
    flags = ["-fsanitize=address", "-D_GLIBCXX_ASSERTIONS"]
    build(*flags, "-shared", "-fPIC", STAND_INS / "mock_driver.cc", "-o", folder / "libcuda.so.1")
    build(*flags, f"-I{native}", folder / "all.cc", "-ldl", "-o", folder / "read")

    def read(contents):
        paths = [folder / f"{index}.bin" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        options = "detect_leaks=0:max_allocation_size_mb=64"
        environment = os.environ | {"LD_LIBRARY_PATH": str(folder), "ASAN_OPTIONS": options}
        result = subprocess.run([folder / "read", *paths], env=environment, capture_output=True)
        for path in paths:
            path.unlink()
        assert result.returncode == 0, result.stderr.decode(errors="replace")
        lines = result.stdout.decode(errors="replace").split("\n")[:-1]
        assert len(lines) == len(contents)
        return lines

    return read


def without_code(content):
    """The file with each cubin cut down to its header, so that mutations fall on the structure."""
    for elf in reversed([*re.finditer(b"\x7fELF", content)]):
        start = elf.start()
        size = content[start - 8 : start]
        end = start + wire.Reader(size).word()
        content = content[: start - 8] + wire.encode(content[start : start + 64]) + content[end:]
        # A plan's message has the size too, at the end of the piece that comes before the cubin.
        content = re.sub(
            rb"(_[a-z0-9_]+)" + re.escape(size), lambda name: name[1] + wire.encode(64), content
        )
    return resealed(content)


def mutated(content, rng):
    data = bytearray(content)
    numbers = [match.start() for match in re.finditer(rb"(?s)[^\0].\0{6}", content)]
    while data == content:
        at = rng.randrange(len(content))
        match rng.randrange(8):
            case 0:
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                del data[at : at + rng.choice([1, 8, len(data)])]
            case 2:
                data[at:at] = rng.randbytes(rng.choice([1, 8, 64]))
            case _:
                at = rng.choice(numbers) + rng.choice([0, 0, 8])
                data[at : at + 8] = wire.encode(rng.choice(WORDS))
    return bytes(data)


def test_a_whole_file_launches_every_plan(read):
    count = json.loads((RELEASE / "bundle" / "manifest.json").read_text())["plans"]
    assert read([PLANS, without_code(PLANS)]) == [f"{2 * count} plans ran"] * 2


def test_any_damage_is_noticed(read):
    rng, small = random.Random(0), without_code(PLANS)
    cuts = [small[:size] for size in range(HEADER_BYTES + 2)]
    for line in read([*cuts, *(mutated(small, rng) for _ in range(TRIALS))]):
        assert re.match("it (is damaged|is truncated|is not a file|has format version)", line)


def test_damage_behind_a_right_checksum_never_reaches_other_memory(read):
    rng, small = random.Random(1), without_code(PLANS)
    lines = read([resealed(mutated(small, rng)) for _ in range(TRIALS)])
    outcomes = Counter(re.sub(r"\d+", "N", line) for line in lines)
    # Each layer was reached: the file, the plans in it, and their launches.
    assert outcomes["it is damaged: a piece of a plan is missing"]
    assert outcomes["the plan refers to a tensor that the node does not have"]
    assert outcomes["N plans ran"]
