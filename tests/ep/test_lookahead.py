from types import SimpleNamespace

from ort_triton import ep
from ort_triton.ep import bridge, executable
from ort_triton.ep.binding import bind

from support.graphs import random_feed
from support.sessions import open_rewritten, small_cnn, small_gemm


def launches_of(plan):
    """All that decides which kernel variants the plan needs."""
    return [
        (launch.kernel.__name__, launch.options, bind(launch, lambda path, argument: argument))
        for launch in plan.launches
    ]


def test_the_first_node_predicts_the_plans_of_its_whole_session(monkeypatch):
    batches = []
    # Each plan stands for its own variants, and none is ever cached.
    plans_as_variants = SimpleNamespace(variants_of=lambda plan: [plan], encode=executable.encode)
    recorder = SimpleNamespace(cached=lambda _: None, compile_ahead=lambda p: batches.append([*p]))
    monkeypatch.setattr(bridge, "executable", plans_as_variants)
    monkeypatch.setattr(bridge, "compiler", recorder)

    model = small_cnn()
    session, _bystander = open_rewritten(model), open_rewritten(small_gemm())
    with ep.record_nodes() as nodes:
        session.run(None, random_feed(model, N=3))
    predicted, made = list(map(launches_of, batches[0])), [launches_of(c.plan()) for _, c in nodes]
    assert len(made) >= 4
    assert all(plan in predicted for plan in made)
    assert all(plan in made for plan in predicted)
