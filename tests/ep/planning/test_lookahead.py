from dataclasses import replace
from types import SimpleNamespace

import pytest

from ort_triton import InferenceSession, ep
from ort_triton.ep.compile.binding import bind
from ort_triton.ep.host import executable
from ort_triton.ep.planning import plans

from support.graphs import ints, parse_model, random_feed
from support.sessions import open_rewritten, small_cnn, small_gemm


def launches_of(plan):
    """All that decides which kernel variants the plan needs."""
    return [
        (launch.kernel.__name__, launch.options, bind(launch, lambda path, argument: argument))
        for launch in plan.launches
    ]


def small_encoder():
    """Its nodes meet sizes that are products, broadcasts, and not derived from the first node's."""
    text = """(float[B,S,16] x, float[64,16] table, float[B,S] mask) => (float[A,C] y) {
        length = Shape<start=1, end=2>(x)  positions = Slice(table, zero, length)
        q = MatMul(x, w)  h = Hardmax(q)  e = Add(h, positions)  r = Relu(e)
        t = Hardmax(r)  m = Unsqueeze(mask, two)  masked = Mul(t, m)  g = Tanh(masked)
        u = Hardmax(g)  rows = Reshape(u, flat)  y = MatMul(rows, v)
    }"""
    return parse_model(text, w=(16, 16), v=(16, 8), zero=ints(0), two=ints(2), flat=ints(-1, 16))


@pytest.mark.parametrize(("make", "sizes"), [(small_cnn, {"N": 3}), (small_encoder, {"S": 5})])
def test_the_first_node_predicts_the_plans_of_its_whole_session(make, sizes, monkeypatch):
    batches = []
    # Each plan stands for its own variants, and none is ever cached.
    plans_as_variants = SimpleNamespace(
        variants_of=lambda plan: [plan], described=executable.described
    )
    recorder = SimpleNamespace(cached=lambda _: None, compile_ahead=lambda p: batches.append([*p]))
    monkeypatch.setattr(plans, "executable", plans_as_variants)
    monkeypatch.setattr(plans, "compiler", recorder)

    model = make()
    session, _bystander = open_rewritten(model), open_rewritten(small_gemm())
    with ep.record_nodes() as nodes:
        session.run(None, random_feed(model, **sizes))
    calls = [replace(call, general=general) for _, call in nodes for general in (False, True)]
    predicted, made = list(map(launches_of, batches[0])), [launches_of(c.plan()) for c in calls]
    assert len(made) >= 8
    assert all(plan in predicted for plan in made)
    assert all(plan in made for plan in predicted)


@pytest.mark.fake_cuda
def test_identical_layers_share_their_plans(monkeypatch):
    text = """(float[N,16] x) => (y) {
        a = MatMul(x, u)  p = Relu(a)  b = MatMul(p, v)  q = Relu(b)  c = MatMul(q, w)  y = Tanh(c)
    }"""
    model, planned = parse_model(text, u=(16, 16), v=(16, 16), w=(16, 16)), []
    monkeypatch.setattr(plans, "log_plan", lambda *facts: planned.append(facts))
    with ep.record_nodes() as nodes:
        InferenceSession(model).run(None, random_feed(model, N=5))
    assert (len(nodes), len(planned)) == (3, 2)
