"""Function bodies, If, Loop, Scan, sequences and optionals."""

import contextlib

import anyio
import numpy as np
import onnx
import pytest

import headrace
from headrace import BlockingEngine, limits

RNG = np.random.default_rng(0)


def opened(text, opset=18, **options):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "lab": 1]>\n{text}')
    return BlockingEngine.open(model, **options)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def close(found, expected):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@contextlib.contextmanager
def compiling_nothing(engine):
    """Programs from the disk's cache count too."""
    device = engine._scheduler.runners()[0].device
    before = set(device._programs)
    yield
    assert set(device._programs) == before


def test_an_operator_without_kernels_of_its_own_runs_through_its_definition():
    text = "g (float[n, 5] x, int64[2] shape) => (float[?, ?] y) { y = CenterCropPad(x, shape) }"
    x = normal(6, 5)
    with opened(text) as engine:
        close(engine.run({"x": x, "shape": [2, 7]})["y"], np.pad(x[2:4], [(0, 0), (1, 1)]))
        assert engine.statistics().batches == 1


def test_every_unsupported_operator_is_listed_when_the_model_opens():
    text = """g (bool c, float[2] x) => (float[2] y) {
        a = lab.First(x)
        unused = lab.Unneeded(x)
        y = If(c) <then_branch = t () => (float[2] r) { r = lab.Second(a) },
                   else_branch = e () => (float[2] r) { r = lab.Third(a) }>
    }"""
    with pytest.raises(headrace.ModelError, match=r"lab\.First.*lab\.Second.*lab\.Third \(opset 1\)$"), opened(text):
        pass


def test_a_branch_that_shapes_decide_costs_no_stage_and_the_other_may_be_invalid():
    text = """g (float[n, m] x) => (float[] y) {
        one = Constant<value_ints = [1]>()
        width = Shape<start = 1>(x)
        thin = Equal(width, one)
        y = If(thin) <then_branch = t () => (float[] r) { r = Squeeze(x, one) },
                      else_branch = e () => (float[] r) { r = Neg(x) }>
    }"""
    with opened(text) as engine:
        close(engine.run(x := normal(4, 1))["y"], x[:, 0])
        close(engine.run(x := normal(4, 3))["y"], -x)
        assert engine.statistics().batches == 2


def test_data_chooses_a_branch_whose_own_shape_depends_on_data():
    text = """g (float[n] x) => (float[?] y) {
        zero = Constant<value_float = 0.0>()
        sum = ReduceSum<keepdims = 0>(x)
        positive = Greater(sum, zero)
        chosen = If(positive) <
            then_branch = t () => (float[?] r) { start = Constant<value_ints = [0]>()
                                                 end = ArgMax(x)
                                                 r = Slice(x, start, end) },
            else_branch = e () => (float[?] r) { r = Mul(x, sum) }>
        y = Add(chosen, sum)
    }"""
    with opened(text) as engine:
        for x in (normal(2000) + 1, normal(30) - 1, normal(99) + 1):
            total = x.sum(dtype=np.float64)
            close(engine.run(x)["y"], (x[: x.argmax()] if total > 0 else x * total) + total)


HALVING = """g (float[n] x, int64 most) => (float[n] y, float[?] peaks) {
    going = Constant<value = bool {1}>()
    y, peaks = Loop(most, going, x) <body = b (int64 i, bool c, float[n] now) => (bool on, float[n] next, float peak) {
        half = Constant<value_float = 0.5>()
        next = Mul(now, half)
        peak = ReduceMax<keepdims = 0>(next)
        on = Greater(peak, half)
    }>
}"""


@pytest.mark.parametrize(("most", "trips"), [(0, 0), (3, 3), (100, 21)])
def test_a_loop_ends_at_its_limit_or_when_the_data_says_so(most, trips):
    x = np.linspace(0, 2**20, 3000, dtype=np.float32)
    with opened(HALVING) as engine:
        outputs = engine.run({"x": x, "most": most})
    close(outputs["y"], x / 2**trips)
    close(outputs["peaks"], 2.0 ** (19 - np.arange(trips)))


def test_a_loop_that_never_ends_fails_its_call_alone(monkeypatch):
    monkeypatch.setattr(limits, "LOOP_TRIPS", 30)
    with opened(HALVING, in_flight=1) as engine:
        with pytest.raises(headrace.InputError, match=r"Loop node .* limit of 30 trips"):
            engine.run({"x": [np.inf], "most": 2**62})
        close(engine.run({"x": [4.0], "most": 2**62})["y"], [0.5])


@pytest.mark.anyio
async def test_cancelling_stops_a_loop_and_frees_its_slot():
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]>\n{HALVING}')
    async with headrace.Engine.open(model, in_flight=1) as engine:
        async with anyio.create_task_group() as group:
            group.start_soon(engine.run, {"x": np.full(100, np.inf), "most": 2**62})
            while engine.statistics().batches < 5:
                await anyio.sleep(0.01)
            group.cancel_scope.cancel()
        close((await engine.run({"x": [4.0], "most": 9}))["y"], [0.5])
        assert engine.statistics().batches < limits.LOOP_TRIPS


def test_state_that_grows_or_counts_compiles_nothing_for_more_trips():
    text = """g (float[1, 40] x, int64 most) => (float[?, 40] y, int64 total) {
        zero = Constant<value_int = 0>()
        y, total = Loop(most, "", x, zero) <
            body = b (int64 i, bool c, float[?, 40] rows, int64 sum) => (bool c, float[?, 40] more, int64 next) {
                scale = Cast<to = 1>(i)
                row = Mul(x, scale)
                more = Concat<axis = 0>(rows, row)
                next = Add(sum, i)
            }>
    }"""
    x = normal(1, 40)
    with opened(text) as engine:
        engine.run({"x": x, "most": 4})
        with compiling_nothing(engine):
            outputs = engine.run({"x": x, "most": 30})
    close(outputs["y"], x * np.array([1, *range(30)])[:, None])
    assert outputs["total"] == sum(range(30))


@pytest.mark.parametrize(
    ("length", "declared", "inlined"), [(4, 4, True), (40, 40, False), (5, "n", False), (0, "n", True)]
)
def test_scan_runs_along_any_axis_in_either_direction(length, declared, inlined):
    text = f"""g (float[80] start, float[80, {declared}] x, float[80, 80] w) => (float[80] last, float[80, ?] y) {{
        last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                                  scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[80] state, float[80] column) => (float[80] next, float[80] next) {{
                mixed = MatMul(state, w)
                sum = Add(mixed, column)
                next = Tanh(sum)
            }}>
    }}"""
    state, x, w, expected = normal(80), normal(80, length), normal(80, 80) / 16, np.zeros((80, length))
    with opened(text) as engine:
        outputs = engine.run({"start": state, "x": x, "w": w})
        assert (engine.statistics().batches == 1) == inlined
    for at in reversed(range(length)):
        state = expected[:, at] = np.tanh(state.astype(np.float64) @ w + x[:, at])
    close(outputs["last"], state)
    close(outputs["y"], expected)


def test_a_loop_gathers_a_sequence_of_ragged_pieces():
    text = """g (float[n] x, int64[m] ends) => (float[?] y) {
        empty = SequenceEmpty()
        count = Size(ends)
        start = Constant<value_ints = [0]>()
        pieces = Loop(count, "", empty) <body = b (int64 i, bool c, seq(float[?]) old) => (bool c, seq(float[?]) new) {
            end = Gather(ends, i)
            stop = Unsqueeze(end, start)
            piece = Slice(x, start, stop)
            new = SequenceInsert(old, piece)
        }>
        y = ConcatFromSequence<axis = 0>(pieces)
    }"""
    x, ends = normal(300), [200, 0, 7, 300, 1]
    with opened(text) as engine:
        close(engine.run({"x": x, "ends": ends})["y"], np.concatenate([x[:end] for end in ends]))
        close(engine.run({"x": x, "ends": [9] * 90})["y"], np.tile(x[:9], 90))
        assert len(engine._scheduler.runners()[0].program._traces) < 20


def test_sequences_are_lists_and_empty_optionals_are_none():
    text = """g (seq(float[?]) xs, optional(float[2]) maybe) => (seq(float[?]) ys, optional(float[2]) same) {
        ys = SequenceMap(xs) <body = b (float[?] x) => (float[?] y) { y = Neg(x) }>
        same = Identity(maybe)
    }"""
    with opened(text) as engine:
        outputs = engine.run({"xs": [[1.0], [2.0, 3.0]]})
        assert [each.tolist() for each in outputs["ys"]] == [[-1], [-2, -3]]
        assert outputs["same"] is None
        outputs = engine.run({"xs": [], "maybe": [4, 5]})
        assert (outputs["ys"], outputs["same"].tolist()) == ([], [4, 5])
        with pytest.raises(headrace.InputError, match='"xs": got a ndarray, expected a list'):
            engine.run({"xs": np.zeros((2, 2))})
