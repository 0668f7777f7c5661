"""RNN, GRU and LSTM: one product for the inputs of all steps, then one kernel that walks through them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ..kernels.contraction.product import matmul
from ..kernels.language import functions as f
from ..kernels.language.errors import Invalid
from ..kernels.language.expression import checked
from ..kernels.language.tensor import Tensor, compute, current_label, tensor
from ..kernels.language.types import INT32
from ..kernels.language.views import broadcast, concatenate, full, narrow, permute, reshape
from ..kernels.recurrence import Recurrence, Stage, Unit, padded_units
from .activations import tanh
from .registry import find, operator

Activation = Callable[[Tensor], Tensor]

BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# How many of alpha and beta each takes.
ACTIVATIONS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "Elu": 1, "LeakyRelu": 1}
ACTIVATIONS |= {"ThresholdedRelu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2}
ONLY_HERE: dict[str, Callable[..., Tensor]] = {
    "Affine": lambda x, alpha=1, beta=0: x * alpha + beta,
    "ScaledTanh": lambda x, alpha=1, beta=1: tanh(x * beta) * alpha,
}


def activation_named(given: str, alphas: list[float], betas: list[float]) -> Activation:
    """Takes the values that it needs from the front of `alphas` and `betas`."""
    name = next((each for each in ACTIVATIONS if each.lower() == given.lower()), None)
    if name is None:
        raise Invalid(f'the activation is "{given}", expected one of {", ".join(ACTIVATIONS)}')
    standard = find("", name, 22)
    function: Any = ONLY_HERE[name] if standard is None else standard.function
    wanted = [("alpha", alphas), ("beta", betas)][: ACTIVATIONS[name]]
    return partial(function, **{key: values.pop(0) for key, values in wanted if values})


@dataclass(frozen=True)
class Layer:
    """What the three kinds have in common. The fields from `activations` on are ONNX's attributes."""

    gates: int
    default_activations: Sequence[str]
    x: Tensor
    input_weights: Tensor
    state_weights: Tensor
    bias: Tensor | None
    lengths: Tensor | None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def __post_init__(self) -> None:
        if self.direction not in BACKWARDS or self.x.rank != 3:
            raise Invalid(f'cannot go through an input of shape {self.x.shape} in the direction "{self.direction}"')
        rows = self.gates * self.units
        _expect("input weights", self.input_weights, (self.directions, rows, self.x.shape[2]))
        _expect("recurrence weights", self.state_weights, (self.directions, rows, self.units))
        _expect("bias", self.bias, (self.directions, 2 * rows))
        _expect("sequence lengths", self.lengths, (self.x.shape[1 - self.layout],))

    @property
    def directions(self) -> int:
        return len(BACKWARDS[self.direction])

    @property
    def units(self) -> int:
        return self.hidden_size or self.state_weights.shape[-1]

    def by_gate(self, x: Tensor) -> Tensor:
        """[directions, count * units, ...] as [directions, count, units, ...]."""
        return reshape(x, (self.directions, x.shape[1] // self.units, self.units, *x.shape[2:]))

    def biases(self) -> list[Tensor]:
        """Those of the input and of the recurrence."""
        both = full((self.directions, 2 * self.gates * self.units), 0, self.x.dtype) if self.bias is None else self.bias
        return [narrow(self.by_gate(both), 1, start, self.gates) for start in (0, self.gates)]

    @cached_property
    def functions(self) -> list[Activation]:
        names = self.activations or [*self.default_activations] * self.directions
        if len(names) < len(self.default_activations) * self.directions:
            raise Invalid(f"got the activations {names}, expected {len(self.default_activations)} for each direction")
        alphas, betas = list(self.activation_alpha), list(self.activation_beta)
        return [activation_named(name, alphas, betas) for name in names]

    def activate(self, number: int, unit: Unit, x: Tensor, clips: bool = True) -> Tensor:
        if self.clip is not None and clips:
            x = f.minimum(f.maximum(x, -self.clip), self.clip)
        first, last = self.functions[number :: len(self.default_activations)][: self.directions] * (3 - self.directions)
        return f.where(unit.is_first_direction, first(x), last(x))

    def run(
        self,
        stages: Sequence[Stage],
        initial: Sequence[Tensor | None],
        bias: Tensor | None = None,
        parameters: Tensor | None = None,
    ) -> list[Tensor]:
        """The outputs, and each final state. `bias` is added to the inputs; by default it is both of the layer's."""
        x, directions = self._time_major(self.x), self.directions
        steps, batch, features = x.shape
        assert self.functions  # a bad name is reported now, with the node's name, and not while kernels are made
        weights = padded_units(self.by_gate(self.input_weights), 2)
        flat = reshape(weights, (directions * self.gates * weights.shape[2], features))
        inputs = reshape(matmul(x, permute(flat, (1, 0))), (steps, batch, *weights.shape[:3]))
        inputs += padded_units(f.add(*self.biases()) if bias is None else bias)

        shape = (directions, batch, self.units)
        starts = [full(shape, 0, x.dtype) if each is None else self._time_major(each) for each in initial]
        for each in starts:
            _expect("initial state", each, shape)
        start = padded_units(concatenate([reshape(each, (1, *shape)) for each in starts], 0))
        parameters = full((directions, 0, self.units), 0, x.dtype) if parameters is None else parameters
        lengths = self._lengths(steps, batch)
        result: Tensor = Recurrence(stages, inputs, padded_units(parameters), start, lengths, BACKWARDS[self.direction])
        result = narrow(result, 3, 0, self.units)
        y = narrow(result, 0, 0, steps)
        finals = [self._time_major(reshape(narrow(result, 0, steps + at, 1), shape)) for at in range(len(starts))]
        return [permute(y, (2, 0, 1, 3)) if self.layout else y, *finals]

    def _time_major(self, x: Tensor) -> Tensor:
        return permute(x, (1, 0, 2)) if self.layout else x

    def _lengths(self, steps: int, batch: int) -> Tensor:
        if (given := self.lengths) is None:
            return broadcast(tensor(steps, INT32), [batch])
        message = f'node "{current_label.get()}": a sequence length is negative, or more than the steps of the input'
        return compute([batch], lambda index: checked(given[index], steps + 1, message))


def _expect(name: str, x: Tensor | None, shape: tuple[int, ...]) -> None:
    if x is not None and x.shape != shape:
        raise Invalid(f"got {name} of shape {x.shape}, expected {shape}")


@operator("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    layer = Layer(1, ["Tanh"], x, w, r, bias, lengths, **attributes)
    stage = Stage(0, layer.by_gate(r), lambda unit: {0: layer.activate(0, unit, unit.inputs[0] + unit.products[0])})
    return layer.run([stage], [hidden])


@operator("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    layer = Layer(3, ["Sigmoid", "Tanh"], x, w, r, bias, lengths, **attributes)
    weights = layer.by_gate(r)

    def gates(unit: Unit) -> list[Tensor]:
        return [layer.activate(0, unit, unit.inputs[gate] + unit.products[gate]) for gate in (0, 1)]

    def blend(unit: Unit, keep: Tensor, recalled: Tensor) -> dict[int, Tensor]:
        return {0: (1 - keep) * layer.activate(1, unit, unit.inputs[2] + recalled) + keep * unit.states[0]}

    def in_one_stage(unit: Unit) -> dict[int, Tensor]:
        keep, reset = gates(unit)
        return blend(unit, keep, reset * (unit.products[2] + unit.parameters[0]))

    def before_the_last_product(unit: Unit) -> dict[int, Tensor]:
        keep, reset = gates(unit)
        return {1: keep, 2: reset * unit.states[0]}

    if linear_before_reset:
        outer, inner = layer.biases()
        summed = concatenate([narrow(outer + inner, 1, 0, 2), narrow(outer, 1, 2, 1)], 1)
        return layer.run([Stage(0, weights, in_one_stage)], [hidden], summed, narrow(inner, 1, 2, 1))
    stages = [
        Stage(0, narrow(weights, 1, 0, 2), before_the_last_product),
        Stage(2, narrow(weights, 1, 2, 1), lambda unit: blend(unit, unit.states[1], unit.products[0])),
    ]
    return layer.run(stages, [hidden, None, None])[:2]


@operator("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    layer = Layer(4, ["Sigmoid", "Tanh", "Tanh"], x, w, r, bias, lengths, **attributes)
    _expect("peepholes", peepholes, (layer.directions, 3 * layer.units))

    def update(unit: Unit) -> dict[int, Tensor]:
        def gate(number: int, seen: Tensor) -> Tensor:
            total = unit.inputs[number] + unit.products[number]
            return layer.activate(0, unit, total + unit.parameters[number] * seen if unit.parameters else total)

        old = unit.states[1]
        admit = gate(0, old)
        keep = 1 - admit if input_forget else gate(2, old)
        new = keep * old + admit * layer.activate(1, unit, unit.inputs[3] + unit.products[3])
        return {0: gate(1, new) * layer.activate(2, unit, new, clips=False), 1: new}

    parameters = None if peepholes is None else layer.by_gate(peepholes)
    return layer.run([Stage(0, layer.by_gate(r), update)], [hidden, cell], parameters=parameters)
