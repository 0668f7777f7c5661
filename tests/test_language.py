"""Sizes and index expressions simplify without changing their values."""

import math
import operator
import random

import numpy as np
import pytest

from headrace.kernels.language import expression as e
from headrace.kernels.language import functions as f
from headrace.kernels.language import sizes as s


def size_program(draw, inputs):
    """The same random arithmetic for the same `draw`, whether the inputs are ints or Sizes."""
    steps = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
    steps += [lambda a, b: s.ceil_div(a, abs(b) or 1), lambda a, b: a if a == b else -b, lambda a, b: a * b // b]
    values = [*inputs, 1, 2, 6, -3]
    for _ in range(6):
        values.append(draw.choice(steps)(draw.choice(values), draw.choice(values)))
    return values


def test_a_tape_replays_to_what_plain_integers_give_or_declines():
    replayed = 0
    for seed in range(1500):
        draw = random.Random(-seed)
        first, second = ([draw.randrange(9) for _ in range(2)] for _ in range(2))
        tape = s.Tape(first)
        try:
            traced = size_program(random.Random(seed), tape.inputs)
            plain = [size_program(random.Random(seed), each) for each in (first, second)]
        except ZeroDivisionError:
            continue
        assert list(map(tape.replay(first), traced)) == plain[0], seed
        if value_of := tape.replay(second):
            replayed += 1
            assert list(map(value_of, traced)) == plain[1], seed
            for size, value in zip(traced, plain[1], strict=True):
                assert value == 0 or value % s.static_factor(size) == 0
    assert replayed > 500


@pytest.mark.parametrize("use", [int, float, repr, lambda size: range(size)])
def test_reading_a_size_ties_the_trace_to_it(use):
    tape = s.Tape([5, 7])
    use(tape.inputs[0])
    assert tape.replay([5, 9]) and not tape.replay([6, 7])


def value(x, grid, size_of):
    args = [value(arg, grid, size_of) for arg in x.args]
    match x.kind:
        case "constant":
            result = size_of(x.data)
        case "variable" | "lane":
            result = grid[x]
        case "sum":
            result = sum(arg * size_of(factor) for arg, factor in zip(args, x.data[0], strict=True)) + size_of(
                x.data[1]
            )
        case "quotient" | "remainder":
            result = np.divmod(args[0], size_of(x.data))[x.kind == "remainder"]
        case _:
            result = x.data.numpy(*args)
    if x.bounds is not None:
        assert np.all((size_of(x.bounds[0]) <= result) & (result <= size_of(x.bounds[1])))
    return result


def index_program(draw, indices, n, where):
    """The same random arithmetic for the same `draw`, on expressions or on arrays."""
    values = list(indices)
    for _ in range(7):
        a, b, c = values[-1], draw.choice(values), draw.choice([1, 2, 3, 4, 8, 12, n, 2 * n, 4 * n, n + 1])
        choices = [a * c + b, a + b, a - b, a + c, a - c, -a, a // c, a % c, a // c * c + a % c, b]
        values.append(draw.choice([*choices, where(a < c, a, b), where(b * 2 >= a, a, b)]))
    return values


def test_index_arithmetic_keeps_its_values_and_bounds():
    replayed = 0
    for seed in range(400):
        draw = random.Random(-seed)
        first, second = draw.randint(2, 7), draw.randint(1, 7)
        tape = s.Tape([first])
        n = tape.inputs[0] if seed % 2 else first
        i, j, lane = e.variable("i", n), e.variable("j", 6), e.Expr("lane", np.dtype(np.int32), (), 4)
        traced = index_program(random.Random(seed), [i, j, j * 4 + lane], n, f.where)
        for length in {first, second} if seed % 2 else {first}:
            if size_of := tape.replay([length]):
                replayed += length != first
                grid = dict(zip((i, j, lane), np.indices((length, 6, 4)), strict=True))
                plain = index_program(
                    random.Random(seed), [grid[i], grid[j], grid[j] * 4 + grid[lane]], length, np.where
                )
                for x, expected in zip(traced, plain, strict=True):
                    assert np.all(value(x, grid, size_of) == expected), seed
                    assert x.kind != "sum" or not np.any(expected % e.multiple_of(x)), seed
    assert replayed > 100


def test_a_position_survives_any_reshape_unchanged():
    draw, tape = random.Random(0), s.Tape([3, 5])
    for _ in range(100):
        shape = draw.choices([1, 2, 3, 8, *tape.inputs], k=draw.randint(1, 4))
        position = e.variable("position", math.prod(shape))
        assert e.flatten(e.unflatten(position, shape), shape) is position
