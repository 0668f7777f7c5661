"""Whatever plans arrive, a memory limit's budget fits it, serves them, and settles."""

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.kernels.launch import Weight
from headrace.plan.budget import Budget, Demand, divide, smallest

sizes = st.integers(1, 1 << 20)


@st.composite
def demands(draw):
    """Plans that take some of their weights from one pool, as the shapes and stages of a model do."""
    pool = [Weight(key, nbytes, bytes) for key, nbytes in enumerate(draw(st.lists(sizes, min_size=1, max_size=20)))]
    layers = st.lists(st.frozensets(st.sampled_from(pool), max_size=3), max_size=12)
    plans = draw(st.lists(st.tuples(sizes, st.just(0) | sizes, layers), min_size=1, max_size=3))
    return [
        Demand(arena, cell, tuple(layers), tuple(weight for weight in pool if any(weight in each for each in layers)))
        for arena, cell, layers in plans
    ]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(demands(), st.integers(1, 12 << 20), st.integers(1, 6))
def test_a_budget_fits_the_limit_unless_none_can(plans, limit, arenas):
    present = Budget(other=512)
    for demand in plans * 2:
        found = divide(limit, demand, present, arenas)
        assert (found is None) == (smallest(demand, 512).nbytes > limit)
        if found is not None:
            assert found.nbytes <= limit
            assert found.serves(demand)
            assert divide(limit, demand, found, found.arenas) == found
            present = found


def test_a_table_far_larger_than_the_layers_stays_on_the_device():
    table, *layers = (Weight(key, 20 << 20 if key == 0 else 1 << 20, bytes) for key in range(41))
    demand = Demand(1024, 0, tuple(frozenset([each]) for each in (table, *layers)), (table, *layers))
    found = divide(45 << 20, demand, Budget(other=0), 1)
    assert table in found.resident
    assert sum(weight.nbytes for weight in found.resident) >= 38 << 20
