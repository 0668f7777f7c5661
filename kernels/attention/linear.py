"""Linear attention: each head keeps a matrix that every token decays, writes to and reads from."""

from collections.abc import Hashable

from ..builder import Generated, Job, Kernel
from ..language.expression import symbol, variable, vector_variable
from ..language.sizes import ceil_div, largest_dividing
from ..language.tensor import Tensor
from ..language.types import c_type
from ..launch import Launch


class LinearAttention(Generated):
    """Gives [heads, rows, value size]. The rows are each step's readings, and then the final state or every state.

    With every head of every sequence as `heads`: `q` is [heads, steps, readers, key size], `k` and `kept` are
    [heads, steps, key size], `v` is [heads, steps, value size] and `initial` is [heads, key size, value size].
    A `rate` of [heads, steps] asks for the delta rule.
    """

    takes_epilogue = keeps_rounding = False

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, kept: Tensor, initial: Tensor, rate: Tensor | None, history: bool
    ) -> None:
        heads, steps, readers, depth = q.shape
        rows = steps * readers + depth * (steps + 1 if history else 1)
        operands = [q, k, v, kept, initial, *([] if rate is None else [rate])]
        super().__init__((heads, rows, v.shape[2]), q.dtype, operands)
        self.history = history

    def parameters(self) -> Hashable:
        return self.history

    def generate(self, job: Job) -> list[Launch]:
        kernel, target, (q, k, v, kept, initial, *rate) = Kernel(job), job.settings.target, self.operands
        (heads, steps, readers, depth), columns, cpu = q.shape, self.shape[2], target.kind == "cpu"
        width = largest_dividing(columns, [each for each in (2, 4, 8, 16) if cpu and each <= target.vector_width])
        head, step, i = variable("head", heads), variable("step", steps), variable("i", depth)
        column = vector_variable("column", columns, width)
        reader = variable("reader", readers)
        kernel.define("query", "int head, int step, int reader, int i", kernel.element(q, (head, step, reader, i)))
        kernel.define("key", "int head, int step, int i", kernel.element(k, (head, step, i)))
        kernel.define("kept", "int head, int step, int i", kernel.element(kept, (head, step, i)))
        kernel.define("value", "int head, int step, int column", kernel.element(v, (head, step, column)), width)
        kernel.define("initial", "int head, int i, int column", kernel.element(initial, (head, i, column)), width)
        for each in rate:
            kernel.define("rate", "int head, int step", kernel.element(each, (head, step)))
        at, result = (head, variable("row", self.shape[1]), column), symbol("result", self.dtype, width > 1)
        kernel.define_store("emit", "int head, int row, int column, vector_t result", at, result, width)

        constants: dict[str, int | str] = {"HEADS": heads, "STEPS": steps, "READERS": readers, "DEPTH": int(depth)}
        constants |= {"VECTORS": columns // width, "WIDTH": width, "HISTORY": self.history}
        constants["vector_t"] = c_type(self.dtype, width)
        threads = 1 if cpu else min(32, target.max_group_size)
        groups, flops = ceil_div(heads * (columns // width), threads), v.size * depth * (5 + 2 * readers)
        return [kernel.launch("attention/linear.cl", [groups], [threads], constants, flops=flops, delta=bool(rate))]
