"""Plans in the cache spare a later process its planning, and never stand in its way."""

import json
import shutil

import pytest

from ort_triton import InferenceSession, ep, warm_up
from ort_triton.ep.compile import cache
from ort_triton.ep.planning import choices

from support.hand_made import ROOT
from support.range_plans import LARGE, SMALL, rectifier, run, work_of
from support.sessions import run_python

pytestmark = pytest.mark.fake_cuda

LATER = """import json, sys
from unittest import mock
sys.modules["torch"] = mock.MagicMock(Tensor=type("Tensor", (), {}))
sys.path.insert(0, sys.argv[1])
import ort_triton
from ort_triton.ops.planning.registry import Call
from support.range_plans import *

session = ort_triton.InferenceSession(rectifier())
with mock.patch.object(Call, "plan", autospec=True, side_effect=Call.plan) as plan:
    work = [work_of(session, SMALL)]
    run(session, LARGE)
    ort_triton.warm_up(session, batches=[LARGE])
    work.append(work_of(session, LARGE))
print(json.dumps([plan.call_count, [[x[1:] for x in each] for each in work]]))
"""


def in_a_later_process():
    """How often a planner ran, and the launches' arguments."""
    result = run_python("-c", LATER, ROOT / "tests")
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_a_later_process_plans_only_what_the_cache_has_lost():
    warm_up(InferenceSession(rectifier()), batches=[SMALL, LARGE])
    count, work = in_a_later_process()
    assert count == 0 and all(work)

    removed, *damaged = (cache.folder() / cache.KERNELS).iterdir()
    removed.unlink()
    for path in damaged:
        path.write_bytes(path.read_bytes()[:-9])
    count, again = in_a_later_process()
    assert count > 0 and again == work


def test_a_cache_that_is_damaged_or_cannot_be_written_costs_only_time():
    expected = work_of(InferenceSession(rectifier()), SMALL)
    [entry] = (folder := cache.folder() / cache.PLANS).iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert work_of(InferenceSession(rectifier()), SMALL) == expected

    shutil.rmtree(folder)
    folder.touch()  # Unlike a mode, this stops root too.
    assert work_of(InferenceSession(rectifier()), SMALL) == expected


def test_a_tuned_winner_reaches_new_sessions_in_spite_of_stored_plans():
    with ep.record_nodes() as nodes:
        run(InferenceSession(rectifier()), LARGE)
    [(_, call)], seen = nodes, [work_of(InferenceSession(rectifier()), LARGE)]
    default = call.plan()
    for winner in (default.candidates[-1], default.candidates[0]):
        choices.store(choices.key_of(call, default), repr(winner))
        seen.append(work_of(InferenceSession(rectifier()), LARGE))
    assert seen[0] == seen[2] != seen[1]
