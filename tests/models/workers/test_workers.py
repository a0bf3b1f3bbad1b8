import os
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from ort_triton.models.workers.pool import Job, Pool, run_together
from ort_triton.models.workers.turns import Need

from support import jobs

IMPORTS = ["support.jobs"]


def test_a_turn_pauses_exactly_what_would_disturb_it(tmp_path):
    names = {"cpu", "cpu child", "gpu", "gpu child"}
    work = [
        Job(partial(jobs.watch, tmp_path, names)),
        Job(partial(jobs.tick, tmp_path, "cpu", Need.CPU)),
        Job(partial(jobs.tick, tmp_path, "gpu", Need.SHARED_GPU)),
    ]
    outcomes = dict(run_together(work, 3, imports=IMPORTS))
    assert outcomes[0].value == [names, names - {"gpu"}, set(), names]
    assert outcomes[2].value > outcomes[1].value > 0.2  # What their clocks left out.


def test_turns_never_overlap_and_each_job_has_its_own_process(tmp_path):
    work = [Job(partial(jobs.note_turn, tmp_path / "journal"))] * 10
    processes = set()
    for _, outcome in run_together(work, 4, imports=IMPORTS):
        assert not Path("/proc", str(outcome.value)).exists()
        processes.add(outcome.value)
    assert (tmp_path / "journal").read_text() == "()" * 10
    assert len(processes) == 10


def test_a_follow_up_goes_before_higher_ranks():
    order = []
    with closing(Pool(1)) as pool:
        for rank in (1, 0):
            pool.submit(Job(os.getpid, rank=rank), f"case {rank}")
        for tag, _ in pool.outcomes():
            order.append(tag)
            if tag == "case 0":
                pool.submit(Job(os.getpid, rank=0), "follow-up")
    assert order == ["case 0", "follow-up", "case 1"]


@pytest.mark.parametrize("knows_processes", [True, False])
def test_each_worker_is_charged_with_its_own_memory(tmp_path, knows_processes):
    with closing(Pool(3, None, IMPORTS, jobs.FileGauge(tmp_path, knows_processes))) as pool:
        for size in (100, 200, 300):
            pool.submit(Job(partial(jobs.take_memory, tmp_path, size)), size)
        peaks = {size: outcome.peak_bytes for size, outcome in pool.outcomes()}
    assert peaks == {100: 100, 200: 200, 300: 300}


def test_a_failure_costs_only_its_own_result():
    work = [
        Job(partial(jobs.die, Need.CPU)),
        Job(partial(jobs.die, Need.WHOLE_MACHINE)),
        Job(jobs.complain),
        Job(partial(os.getenv, "COLOUR"), {"COLOUR": "red"}),
    ]
    outcomes = dict(run_together(work, 3, imports=IMPORTS))
    assert outcomes[0].failure == outcomes[1].failure == "its process died (Killed): last words"
    assert outcomes[2].failure == "a cause on two lines"
    assert "Traceback" in outcomes[2].log
    assert outcomes[3].value == "red"


def test_a_deadline_keeps_what_has_ended_and_leaves_no_process(tmp_path):
    with closing(Pool(2, None, IMPORTS)) as pool:
        pool.submit(Job(partial(os.getpid)), "quick")
        assert [tag for tag, _ in pool.outcomes()] == ["quick"]
        pool.submit(Job(jobs.hang), "stuck")
        assert not list(pool.outcomes(time.monotonic() + 0.3))
        (process,) = [worker.pid for worker in pool._workers]
    assert not Path("/proc", str(process)).exists()


def test_an_import_that_starts_cuda_is_left_to_the_workers(tmp_path, monkeypatch):
    (tmp_path / "starts_cuda.py").write_text(
        "import ort_triton.models.workers.forks as f; f._cuda_has_started = lambda: True"
    )
    monkeypatch.syspath_prepend(tmp_path)
    imports = ["colorsys", "not_installed", "starts_cuda"]
    outcomes = dict(
        run_together([Job(partial(jobs.is_imported, m)) for m in imports], 1, 60, imports)
    )
    assert [outcomes[index].value for index in range(3)] == [True, False, False]


def test_files_beside_the_users_script_do_not_run_as_a_worker_starts(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    ((_, outcome),) = run_together([Job(partial(abs, -1))], 1)
    assert outcome.value == 1


def test_a_silent_worker_is_given_up():
    ((_, outcome),) = run_together([Job(jobs.hang)], 1, timeout=0.1)
    assert outcome.failure == "no answer in 0.1 s"
