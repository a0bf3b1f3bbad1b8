"""The library's reader of bundles, under AddressSanitizer, on seeded mutations of real files."""

import json
import os
import random
import re
import subprocess
from collections import Counter

import pytest

from ort_triton import compile_model
from ort_triton.ep.host import wire

from support.bundles import HEADER_BYTES, RELEASE, STAND_INS, build, resealed
from support.graphs import parse_model
from support.hand_made import ROOT

TRIALS = int(os.environ.get("MUTATIONS", "300"))
WORDS = [-(2**63), -1, 0, 1, 2, 3, 4, 6, 255, 2**20, 2**32, 2**61, 2**63 - 1]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """`read(contents)` gives a line for each. The sanitizer stops at the first bad access."""
    folder, native = tmp_path_factory.mktemp("reader"), ROOT / "ep" / "native"
    names = "book", "bundle", "cuda_driver", "formulas", "host", "plan", "range_plan"
    sources = [next(native.rglob(f"{name}.cc")) for name in names]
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


def compile_product(folder):
    model = parse_model(
        "(float16[N,64] x) => (y) { y = MatMul(x, w) }", dtype="float16", w=(64, 64)
    )
    compile_model(model, folder, batches=[2, 3, 300], gpu="h100")


@pytest.fixture(scope="module", params=[1, 2])
def bundle(request, compiling, tmp_path_factory):
    """The manifest and the plans, in each version of the format."""
    folder = RELEASE / "bundle"
    if request.param > 1:
        compiling(compile_product, folder := tmp_path_factory.mktemp("bundle"))
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["version"] == request.param
    return manifest, (folder / "plans.bin").read_bytes()


def without_code(content):
    """The file with each cubin cut down to its header, so that mutations fall on the structure."""
    for elf in reversed([*re.finditer(b"\x7fELF", content)]):
        start = elf.start()
        size = content[start - 8 : start]
        end = start + wire.Reader(size).word()
        content = content[: start - 8] + wire.encode(content[start : start + 64]) + content[end:]
        # In version 1 a plan has the size too, at the end of the piece before the cubin.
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


def test_a_whole_file_launches_every_plan(read, bundle):
    manifest, plans = bundle
    count = manifest["plans"] * (2 if manifest["version"] == 1 else 1)  # With TF32 and without.
    assert read([plans, without_code(plans)]) == [f"{count} plans ran"] * 2


def test_any_damage_is_noticed(read, bundle):
    rng, small = random.Random(0), without_code(bundle[1])
    cuts = [small[:size] for size in range(HEADER_BYTES + 2)]
    for line in read([*cuts, *(mutated(small, rng) for _ in range(TRIALS))]):
        assert re.match("it (is damaged|is truncated|is not a file|has format version)", line)


def test_damage_behind_a_right_checksum_never_reaches_other_memory(read, bundle):
    manifest, plans = bundle
    rng, small = random.Random(1), without_code(plans)
    lines = read([resealed(mutated(small, rng)) for _ in range(TRIALS)])
    outcomes = Counter(re.sub(r"\d+", "N", line) for line in lines)
    # Each layer was reached: the file, the plans in it, and their launches.
    if manifest["version"] == 1:
        assert outcomes["it is damaged: a piece of a plan is missing"]
    else:
        assert outcomes["it is damaged: the plan has an invalid formula"]
        assert outcomes["it is damaged: the plan refers to a size that it does not have"]
    assert outcomes["the plan refers to a tensor that the node does not have"]
    assert outcomes["N plans ran"]
