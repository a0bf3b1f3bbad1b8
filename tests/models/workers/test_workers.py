import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from ort_triton.models.workers.lock import Need
from ort_triton.models.workers.process import NOT_REACHED, Job
from ort_triton.models.workers.run import Run, Settings

from support.models import jobs

IMPORTS = ["support.models.jobs"]


def outcomes_of(work, imports=IMPORTS, gauge=None, **settings):
    """By index, in the order in which they ended."""
    outcomes = {}

    async def task(index, job):
        outcomes[index] = await run.do(f"job {index}", job if isinstance(job, Job) else Job(job))
        run.save(list(outcomes))

    with Run(Settings(**settings), gauge) as run:
        run.complete([task(*each) for each in enumerate(work)], imports)
    return outcomes


def assert_gone(note):
    def is_alive(pid):
        try:
            return "zombie" not in Path("/proc", pid, "status").read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 30
    while alive := [pid for pid in note.read_text().split() if is_alive(pid)]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.01)


def test_workers_prepare_together_and_measure_alone_in_rounds(tmp_path):
    journal = tmp_path / "journal"
    needs = Need.SHARED_GPU, Need.WHOLE_GPU, Need.CPU, Need.SHARED_GPU, Need.WHOLE_MACHINE
    outcomes = outcomes_of([partial(jobs.note, journal, *needs)] * 9, jobs=4)
    assert all(outcome.value > 0 for outcome in outcomes.values())

    holders, seen, rounds = {}, [], ""
    for pid, need in map(str.split, journal.read_text().splitlines()):
        holders[pid] = need
        seen.append(sorted(each for each in holders.values() if each != "-"))
        rounds += {"-": "", "WHOLE_MACHINE": "m"}.get(need, " ")
    assert len(holders) == 9
    assert max(map(len, seen)) > 1
    for held in seen:
        assert "WHOLE_MACHINE" not in held or len(held) == 1
        assert "WHOLE_GPU" not in held or held.count("CPU") == len(held) - 1
    assert rounds.split() == ["m" * 6, "m" * 3]


@pytest.mark.parametrize("place", [0, 2])
def test_a_solitary_worker_has_the_machine_from_start_to_end(tmp_path, place):
    def noting(name):
        needs = Need.SHARED_GPU, Need.CPU, Need.WHOLE_GPU, Need.CPU, Need.WHOLE_MACHINE
        return partial(jobs.note, tmp_path / name, *needs)

    work = [Job(noting("journal"), rank=(index,), is_solitary=index == place) for index in range(5)]
    work.append(Job(partial(os.sched_getaffinity, 0), rank=(-1,), cores=1, is_solitary=True))
    outcomes = outcomes_of(work, jobs=4)
    assert outcomes[5].value == os.sched_getaffinity(0)

    pids = [line.split()[0] for line in (tmp_path / "journal").read_text().splitlines()]
    stretches = [pid for pid, _ in itertools.groupby(pids)]
    assert len(stretches) > 5, "the others still take turns"
    assert stretches.count(stretches[0 if place == 0 else -1]) == 1


def test_a_cache_that_cannot_be_made_is_not_shared(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ORT_TRITON_CACHE", str(tmp_path / "file" / "cache"))
    with Run(Settings()) as run:
        assert not any(Path(run.cache_without_tuning()["ORT_TRITON_CACHE"]).iterdir())


def test_a_follow_up_goes_before_higher_ranks():
    order = []

    async def task(rank, *labels):
        for label in labels:
            await run.do(label, Job(os.getpid, rank=(rank,)))
            order.append(label)

    with Run(Settings(jobs=1)) as run:
        run.complete([task(1, "case 1"), task(0, "case 0", "follow-up")])
    assert order == ["case 0", "follow-up", "case 1"]


@pytest.mark.parametrize("knows_processes", [True, False])
def test_each_worker_is_charged_with_its_own_memory(tmp_path, knows_processes):
    work = [partial(jobs.take_memory, tmp_path, size) for size in (100, 200, 300)]
    outcomes = outcomes_of(work, gauge=jobs.FileGauge(tmp_path, knows_processes), jobs=3)
    assert [outcomes[index].peak_bytes for index in range(3)] == [100, 200, 300]


def test_a_failure_costs_only_its_own_result(capsys):
    work = [partial(jobs.die, need) for need in Need]
    work += [jobs.complain, Job(partial(os.getenv, "COLOUR"), {"COLOUR": "red"})]
    outcomes = outcomes_of(work, jobs=3, verbose=True)
    assert {outcomes[i].failure for i in range(4)} == {"its process died (Killed): last words"}
    assert outcomes[4].failure == "a cause on two lines"
    assert "Traceback" in capsys.readouterr().err
    assert outcomes[5].value == "red"


def test_a_silent_worker_is_given_up_but_not_one_that_waits_for_it(tmp_path):
    work = [partial(jobs.hang, tmp_path / "pids")]
    work += [partial(jobs.note, tmp_path / "journal", Need.WHOLE_MACHINE)]
    outcomes = outcomes_of(work, jobs=2, timeout=2)
    assert [outcomes[index].failure for index in range(2)] == ["no answer in 2 s", None]


def test_the_time_limit_ends_the_run(tmp_path):
    outcomes = outcomes_of([partial(jobs.hang, tmp_path / "pids")] * 3, jobs=2, time_limit=0.3)
    assert {outcome.failure for outcome in outcomes.values()} <= {NOT_REACHED}


def test_near_the_time_limit_those_that_are_ready_measure(tmp_path):
    ready = partial(jobs.note, tmp_path / "journal", Need.WHOLE_MACHINE)
    slow, outcomes = partial(time.sleep, 600), []

    async def task():
        await run.do("starting the server", Job(os.getpid))
        run._last_call = time.monotonic() + 2
        outcomes.extend(await asyncio.gather(*(run.do("", Job(w)) for w in (ready, slow, ready))))

    with Run(Settings(jobs=3, time_limit=60)) as run:
        run.complete([task()], IMPORTS)
    assert [outcome.failure for outcome in outcomes] == [None, NOT_REACHED, None]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_keeps_what_has_ended_and_leaves_no_process(tmp_path, signal_number):
    script = f"""if True:
        import os, signal, sys; from functools import partial; from pathlib import Path
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.path[:] = {sys.path}
        import runpy; test = runpy.run_path({__file__!r}); jobs = test["jobs"]
        stuck = partial(jobs.hang, Path("pids"), signal_number={signal_number:d})
        test["outcomes_of"]([os.getpid, stuck, os.getpid], jobs=1, json_path=Path("saved"))"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert ended.returncode == -signal_number
    assert json.loads((tmp_path / "saved").read_text()) == [0]
    assert_gone(tmp_path / "pids")


def test_an_import_that_starts_cuda_is_left_to_the_workers(tmp_path, monkeypatch):
    (tmp_path / "starts_cuda.py").write_text(
        "import ort_triton.models.workers.fork_server as f; f._cuda_has_started = lambda: True"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    imports = ["colorsys", "not_installed", "starts_cuda"]
    outcomes = outcomes_of([partial(jobs.is_imported, m) for m in imports], imports, jobs=1)
    assert [outcome.value for outcome in outcomes.values()] == [True, False, False]


def test_files_in_the_current_folder_do_not_run_as_a_worker_starts(tmp_path, monkeypatch):
    (tmp_path / "selectors.py").write_text("import os; os._exit(3)")
    monkeypatch.chdir(tmp_path)
    assert outcomes_of([partial(abs, -1)])[0].value == 1
