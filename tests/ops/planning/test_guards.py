"""Random questions about open sizes keep their answers at all the sizes that pass the guards."""

import operator
import os
import random
from contextlib import suppress

import numpy as np
import pytest

from ort_triton.ep.host import range_plans
from ort_triton.ep.host.nodes import Declared, Node, signature_of
from ort_triton.ep.host.range_plans import Fit
from ort_triton.ops.planning import sizes
from ort_triton.ops.planning.dynamic import known_multiple, polynomial_of, sample
from ort_triton.ops.planning.guards import Guards, Relation
from ort_triton.ops.planning.plan import Device
from ort_triton.ops.spec.node_format import Config

from support.other_sizes import value_at

ROUNDS = int(os.environ.get("RANDOM_GUARDS", 60))
VALUES = (0, 1, 2, 3, 4, 6, 7, 16)
NODE = Node(None, "", Config(), (Declared("x", False, np.dtype("f4"), ("a", "b", "c")),), ())
DEVICE = Device("", 0, 1, 0, False)

OPERATIONS = [
    *[operator.add, operator.sub, operator.mul, operator.floordiv] * 3,
    *[operator.mod, sizes.least, sizes.most, sizes.ceil_div, sizes.round_up] * 2,
    *(operator.and_, operator.or_, operator.xor),
    lambda a, b: sizes.exact_quotient(a, b) if sizes.surely_divides(b, a) else a // b,
    lambda a, b: sizes.noting_alignment(a),
    lambda a, b: sizes.scaled(a, 0.7),
    lambda a, b: abs(a),
]
QUESTIONS = [operator.eq, operator.lt, operator.ge]
SHORTCUTS = [sizes.surely_equal, sizes.surely_less, sizes.surely_divides]
HOLDS = {
    Relation.ZERO: operator.eq,
    Relation.NOT_ZERO: operator.ne,
    Relation.NOT_NEGATIVE: operator.ge,
}


def random_steps(rng):
    """Each is a function, and the numbers of the two values that it is applied to."""
    steps, count = [], 3
    for _ in range(rng.randint(4, 14)):
        operands = rng.randrange(count), rng.randrange(count)
        if rng.random() < 0.4:
            steps.append((rng.choice([-3, -1, 1, 1, 2, 2, 3, 4, 8]),))
            operands, count = (operands[0], count)[:: rng.choice([1, 1, -1])], count + 1
        function = rng.choice(rng.choice([OPERATIONS] * 3 + [QUESTIONS, SHORTCUTS]))
        steps.append((function, *operands))
        count += function in OPERATIONS
    return steps


def run(steps, shape):
    """The values, the plain answers and the sure ones."""
    values, answers, shortcuts = [*shape], [], []
    lists = dict.fromkeys(QUESTIONS, answers) | dict.fromkeys(SHORTCUTS, shortcuts)
    for function, *operands in steps:
        result = function(*(values[i] for i in operands)) if operands else function
        lists.get(function, values).append(result)
    return values, answers, shortcuts


def passes(guards, given):
    with suppress(ZeroDivisionError):
        return all(HOLDS[relation](value_at(p, given), 0) for p, relation in guards)


@pytest.mark.parametrize("general", [False, True])
def test_answers_and_values_hold_wherever_the_guards_do(general):
    rng, served = random.Random(general), 0
    for _ in range(ROUNDS):
        steps, first = random_steps(rng), rng.choices(VALUES[rng.random() < 0.9 :], k=3)
        call = NODE.call([first], DEVICE)
        guards = Guards(call.open_sizes, general)
        try:
            with guards.recording():
                values, answers, shortcuts = run(steps, call.inputs[0].shape)
        except ZeroDivisionError:
            continue
        assert [*map(sample, values)] == run(steps, first)[0]
        encoded = range_plans.encode(call, guards, (), signature_of(call))
        for shape in [first, *(rng.choices(VALUES, k=3) for _ in range(40))]:
            given = dict(zip(call.open_sizes, shape, strict=True))
            fit = range_plans.fit([encoded], signature_of(NODE.call([shape], DEVICE)))
            assert fit or shape is not first
            if not fit:
                continue
            served += 1
            assert passes(guards.required, given)
            exact, true_answers, facts = run(steps, shape)
            assert [value_at(polynomial_of(n), given) for n in values] == exact
            assert not any(map(operator.mod, exact, (known_multiple(n) or 1 for n in values)))
            assert answers == true_answers
            assert all(map(operator.le, shortcuts, facts))
            assert fit is Fit.VALID or (passes(guards.preferred, given) and shortcuts == facts)
    assert served > 10 * ROUNDS
