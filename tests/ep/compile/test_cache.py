"""A cache that is damaged or cannot be written costs time, and nothing else."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from ort_triton.ep.compile import cache, compiler, variants
from ort_triton.ep.compile.digests import digest_of
from ort_triton.ep.compile.variants import Binary, Variant

from support.sessions import run_python

BINARY = Binary("kernel", 4, 1024, 0, b"\x7fELF\n\x00code")


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Asks for a kernel as a new process would, and says whether it had to be compiled."""
    monkeypatch.setenv("ORT_TRITON_CACHE", str(tmp_path / "the caché"))

    def compiles(key="first"):
        monkeypatch.setattr(compiler, "binaries", {})
        variant = mock.Mock(key=key, **{"compile.return_value": BINARY})
        assert compiler.compiled(variant) == compiler.compiled(variant) == BINARY
        assert variant.compile.call_count <= 1
        return variant.compile.called

    return compiles


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data.replace(b"code", b"cone")],
    ids=["empty", "truncated", "changed"],
)
def test_a_damaged_entry_is_compiled_again_and_mended(compiles, damage):
    assert [compiles(), compiles()] == [True, False]
    [entry] = (cache.folder() / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize("data", [b'{"name": "kernel", "colour": 3}\ncode', b"\x80\x04pickle"])
def test_an_entry_in_another_releases_format_is_compiled_again(compiles, data):
    cache.write("kernels", "first", data)
    assert [compiles(), compiles()] == [True, False]


def test_processes_that_share_an_entry_never_see_half_of_it(compiles):
    script = """import sys
from ort_triton.ep.compile import cache

for _ in range(200):
    cache.write("kernels", "shared", sys.argv[1].encode() * 100_000)
    assert len(set(cache.read("kernels", "shared"))) == 1"""
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda letter: run_python("-c", script, letter), "abc"))
    assert [result.stderr for result in results] == [""] * 3
    assert [entry.name for entry in (cache.folder() / "kernels").iterdir()] == ["shared"]


def test_the_key_covers_the_source_the_versions_of_the_tools_and_the_gpu(monkeypatch):
    def key(source="first", capability=90):
        return Variant(mock.Mock(cache_key=source), capability, {}, {}, {}, {}).key

    keys = [key(), key(source="second"), key(capability=80)]
    assert key() == keys[0]
    monkeypatch.setattr("triton.__version__", "9.9")
    keys.append(key())
    monkeypatch.setattr(variants, "get_ptxas_version", lambda capability: "release 99.9")
    assert len({*keys, key()}) == 5


def test_an_entry_under_another_name_is_not_trusted(compiles):
    compiles("first")
    (cache.folder() / "kernels" / "first").rename(cache.folder() / "kernels" / "second")
    assert compiles("second")


def test_a_cache_that_cannot_be_written(compiles):
    cache.folder().write_text("A file in the folder's place stops even root.")
    assert [compiles(), compiles()] == [True, True]


def test_where_the_cache_is(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    monkeypatch.setenv("ORT_TRITON_CACHE", "~/kernels")
    assert cache.folder() == Path("/home/me/kernels")
    monkeypatch.delenv("ORT_TRITON_CACHE")
    assert cache.folder() == Path("/caches/ort-triton")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.folder() == Path("/home/me/.cache/ort-triton")
    monkeypatch.setattr(Path, "home", mock.Mock(side_effect=RuntimeError))
    assert cache.folder() == Path("/.cache/ort-triton")


def fill(*numbers):
    """Kernels of a tenth of a megabyte, each used later than the one before."""
    for number in numbers:
        cache.write(cache.KERNELS, key := cache.key_of(number), bytes(10**5))
        os.utime(cache.folder() / cache.KERNELS / key, (number, number))


def test_the_least_recently_used_kernels_make_room(compiles, monkeypatch):
    monkeypatch.setenv("ORT_TRITON_CACHE_MB", "1")
    fill(*range(9))
    assert cache.read(cache.KERNELS, cache.key_of(0))
    for number in range(9, 12):
        fill(number)
        assert cache.usage(cache.KERNELS)[1] <= 10**6
    kept = [number for number in range(12) if cache.read(cache.KERNELS, cache.key_of(number))]
    assert kept == [0, *range(4, 12)]


def test_a_process_seldom_looks_at_the_size(compiles, monkeypatch):
    monkeypatch.setenv("ORT_TRITON_CACHE_MB", "16")
    monkeypatch.setattr(cache, "_entries", listing := mock.Mock(return_value=[]))
    fill(*range(15))
    assert listing.call_count == 2


def test_tuning_results_and_the_files_of_others_stay(compiles, monkeypatch):
    fill(1)
    cache.write(cache.TUNING, cache.key_of(1), b"winner")
    folder = cache.folder() / cache.KERNELS
    others = {folder / name for name in ("notes", cache.key_of("named like ours"))}
    for path in others:
        path.write_bytes(bytes(100))
    (link := folder / cache.key_of("link")).symlink_to(folder / cache.key_of(1))
    monkeypatch.setenv("ORT_TRITON_CACHE_MB", "0")
    monkeypatch.setattr(cache, "_room", {})
    assert [compiles(cache.key_of(2)), compiles(cache.key_of(2))] == [True, True]
    assert set(folder.iterdir()) == {*others, link}
    assert cache.read(cache.TUNING, cache.key_of(1)) == b"winner"


def test_processes_trim_side_by_side(compiles, monkeypatch):
    script = """import sys
from ort_triton.ep.compile import cache

for number in range(200):
    cache.write("kernels", key := cache.key_of(sys.argv[1], number), bytes(50_000))
    assert cache.read("kernels", key) in (None, bytes(50_000))"""
    monkeypatch.setenv("ORT_TRITON_CACHE_MB", "1")
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda letter: run_python("-c", script, letter), "abc"))
    assert [result.stderr for result in results] == [""] * 3
    assert 0.8e6 < cache.usage(cache.KERNELS)[1] < 1.2e6


@pytest.mark.parametrize("value", ["2GB", "-1", "1.5"])
def test_a_bound_that_is_no_number_is_named(compiles, monkeypatch, value):
    monkeypatch.setenv("ORT_TRITON_CACHE_MB", value)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"ORT_TRITON_CACHE_MB must be .* '{value}'"):
            compiles()
        (cache.folder() / cache.KERNELS / "first").unlink()


@pytest.mark.parametrize(
    ("module", "count"), [("ort_triton.ops.kernels.conv.conv", 3), ("__main__", 8)]
)
def test_a_few_kernels_or_a_users_own_start_no_workers(compiles, monkeypatch, module, count):
    monkeypatch.setattr(compiler, "binaries", {})
    monkeypatch.setattr(compiler.os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(compiler.workers.subprocess, "Popen", mock.Mock(side_effect=AssertionError))
    traits = {"compile.return_value": BINARY, "kernel.fn.__module__": module}
    missing = [mock.Mock(key=str(index), **traits) for index in range(count)]
    compiler.compile_ahead(missing)
    assert [compiler.cached(variant) for variant in missing] == [BINARY] * count


@pytest.mark.parametrize("size", [1, 2**21, 2**22 + 1])
def test_a_blob_is_named_by_all_of_its_content(compiles, size):
    content = bytes(size)
    name = cache.write_blob(cache.MODELS, [content[:1], content[1:]])
    assert name == digest_of(content) != digest_of(content + b"\0")
    assert cache.read_blob(cache.MODELS, name)[:] == content
    for damaged in (b"", content[:-1], content[:-1] + b"\1", b"\1" + content[1:]):
        (cache.folder() / cache.MODELS / name).write_bytes(damaged)
        assert cache.read_blob(cache.MODELS, name) is None


def test_each_section_is_bounded_by_itself(compiles, monkeypatch):
    monkeypatch.setenv("ORT_TRITON_CACHE_MB", "1")
    monkeypatch.setenv("ORT_TRITON_CACHE_MODELS_MB", "2")
    fill(1)
    for number in range(8):
        cache.write(cache.PLANS, cache.key_of(number), bytes(400_000))
        cache.write_blob(cache.MODELS, [bytes([number]) * 400_000])
    counts = [cache.usage(section)[0] for section in (cache.KERNELS, cache.PLANS, cache.MODELS)]
    assert counts == [1, 2, 4]


def test_a_draft_is_removed_once_it_is_old(compiles):
    old, new = (cache.folder() / cache.MODELS / f".partial-{name}" for name in "ab")
    for scratch in (old, new):
        scratch.mkdir(parents=True)
        (scratch / "blob").write_bytes(b"half")
    os.utime(old, (0, 0))
    cache.write_blob(cache.MODELS, [b"whole"])
    assert new.exists() and not old.exists()
