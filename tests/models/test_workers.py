import os
from collections import Counter
from functools import partial
from pathlib import Path

from ort_triton.models.workers import Job, _share_of_cores, run_in_turns, run_together

from support import jobs


def test_workers_prepare_in_groups_and_then_take_turns(tmp_path):
    journal = tmp_path / "journal"
    work = [Job(partial(jobs.note_phases, journal, name)) for name in "abc"]
    processes = []
    for _, outcome in run_in_turns(work, limit=2):
        assert not Path("/proc", str(outcome.value)).exists()
        processes.append(outcome.value)
    lines = journal.read_text().splitlines()
    assert sorted(lines[:2]) == ["a prepares", "b prepares"]
    assert lines[2:6] == ["a warms up", "a times", "b warms up", "b times"]
    assert lines[6:] == ["c prepares", "c warms up", "c times"]
    assert len(set(processes)) == 3


def test_peak_memory_is_the_use_in_a_turn_less_the_use_after_it(tmp_path):
    def bytes_in_use():
        return 1300 if journal.read_text().endswith("warms up\n") else 1000

    journal = tmp_path / "journal"
    work = [Job(partial(jobs.note_phases, journal, "a"))]
    ((_, outcome),) = run_in_turns(work, 1, bytes_in_use=bytes_in_use)
    assert outcome.peak_bytes == 300


def test_a_failure_costs_only_its_own_result():
    work = [
        Job(partial(jobs.die, in_turn=False)),
        Job(partial(jobs.die, in_turn=True)),
        Job(jobs.complain),
        Job(partial(os.getenv, "COLOUR"), {"COLOUR": "red"}),
    ]
    for run in (run_in_turns, run_together):
        outcomes = dict(run(work, 3))
        assert outcomes[0].failure == outcomes[1].failure == "its process died (Killed): last words"
        assert outcomes[2].failure == "a cause on two lines"
        assert "Traceback" in outcomes[2].log
        assert outcomes[3].value == "red"


def test_workers_that_prepare_together_spread_over_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert _share_of_cores(0, workers=1) == list(range(16))
    uses = Counter(core for index in range(16) for core in _share_of_cores(index, workers=16))
    assert uses == dict.fromkeys(range(16), 4)


def test_files_beside_the_users_script_do_not_run_as_a_worker_starts(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    ((_, outcome),) = run_together([Job(partial(abs, -1))], 1)
    assert outcome.value == 1


def test_a_silent_worker_is_given_up():
    ((_, outcome),) = run_together([Job(jobs.hang)], 1, timeout=0.1)
    assert outcome.failure == "no answer in 0.1 s"
