"""Seeded mutations of small models and of requests. Each must give a result or one of our errors.

python tests/mutations.py 10000        # all seeds below that, under a cap on time and memory
python tests/mutations.py --seed 17    # one again, with its traceback
"""

import argparse
import copy
import faulthandler
import json
import random
import resource
import subprocess
import sys
import traceback
from collections import Counter
from contextlib import ExitStack

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.parser import parse_model

import headrace

SECONDS = 60  # for one mutation, compiling included
PEAK_BYTES = 2 * 2**30

MODELS = [
    """conv (float[n, 2, 6, 6] x) => (float[n, 3] y) <float[4, 2, 3, 3] w = {}, float[4] b = {}, float[3, 4] v = {}> {
        c = Conv<pads = [1, 1, 1, 1], strides = [1, 1], dilations = [1, 1], group = 1>(x, w, b)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
        a = GlobalAveragePool(p)
        f = Flatten<axis = 1>(a)
        y = Gemm<transB = 1, alpha = 0.5>(f, v) }""",
    """text (int64[n, 3] ids) => (float[n, 3, 3] y) <float[5, 4] table = {}, float[4] gain = {}> {
        e = Gather<axis = 0>(table, ids)
        h = LayerNormalization<axis = -1>(e, gain)
        t = Transpose<perm = [0, 2, 1]>(h)
        s = MatMul(h, t)
        y = Softmax<axis = -1>(s) }""",
    """views (float[n, 6] x) => (float[] y)
        <int64[2] shape = {-1, 3}, int64[1] one = {1}, int64[1] three = {3}, int64[4] pads = {0, 1, 0, 1}> {
        r = Reshape(x, shape)
        s = Slice(r, one, three, one, one)
        p = Pad(s, pads)
        a, b = Split<axis = 1, num_outputs = 2>(p)
        c = Concat<axis = 0>(b, a)
        y = ReduceSum<keepdims = 0>(c, one) }""",
    """sizes (float[2, 3] x) => (float[] y)
        <int64[2] shape = {2, 3}, int64[2] times = {2, 1}, int64 k = {3}, int64 one = {1}> {
        z = ConstantOfShape(shape)
        r = Range(one, k, one)
        f = Cast<to = 1>(r)
        m = ReduceMax(f)
        e = Expand(m, shape)
        s = Sum(x, z, e)
        y = Tile(s, times) }""",
    """image (float[1, 2, 4, 4] x) => (float[] y) <float[4] scales = {1, 1, 2, 2}, float[2, 1, 2, 2] w = {}> {
        r = Resize<mode = "linear">(x, , scales)
        t = ConvTranspose<strides = [2, 2]>(r, w)
        y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(t) }""",
    """control (float[2] x, bool c) => (float[2] y) {
        t = local.Twice(x)
        y = If(c) <then_branch = a () => (float[2] p) { p = Neg(t) },
                   else_branch = b () => (float[2] q) { q = Abs(x) }> }
        <domain: "local", opset_import: ["": 21]> Twice (a) => (b) { b = Add(a, a) }""",
    """ordered (float[n, 5] x) => (float[] y) <int64[1] k = {2}, int64 axis = {1}> {
        v, i = TopK<axis = 1, largest = 1>(x, k)
        c = CumSum<exclusive = 1>(x, axis)
        g = GatherElements<axis = 1>(c, i)
        s = ScatterElements<axis = 1>(x, i, g)
        y = Einsum<equation = "ij,kj->ik">(s, c) }""",
    """recurrent (float[3, n, 2] x) => (float[] y) <float[1, 6, 2] w = {}, float[1, 6, 2] r = {}, int64[1] one = {1}> {
        a = GRU<hidden_size = 2>(x, w, r)
        y = Squeeze(a, one) }""",
    """quantised (float[n, 4] x) => (float[] y)
        <int8[4, 2] w = {1, -2, 3, 4, -5, 6, 7, 8}, float[2, 2] scales = {}, float s = {0.1}, uint8 z = {3}> {
        q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)
        v = DequantizeLinear<axis = 0, block_size = 2>(w, scales)
        y = MatMul(d, v) }""",
    """found (float[2, 4] x) => (float[] y) <int64[4] shape = {1, 8, 1, 1}> {
        i = NonZero(x)
        t = Transpose<perm = [1, 0]>(i)
        g = GatherND<batch_dims = 0>(x, t)
        r = Reshape(g, shape)
        y = DepthToSpace<blocksize = 2>(r) }""",
]
NUMBERS = [0, 1, -1, 2, 3, -3, 7, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
VALUES = [None, True, "", "x", "\ud800", "FP16", "BOOL", 1.5, 1e999, [], {}, [[1], [2, 3]], [None], *NUMBERS, 10**30]


def seed_model(index):
    model = parse_model('<ir_version: 10, opset_import: ["": 21, "local": 1]>' + MODELS[index].replace("{}", "{0}"))
    rng = np.random.default_rng(index)
    for tensor in model.graph.initializer:
        if tensor.float_data == [0]:
            tensor.CopyFrom(numpy_helper.from_array(rng.standard_normal(tuple(tensor.dims), np.float32), tensor.name))
    return model


def batch_for(inputs):
    shapes = {info.name: [axis if isinstance(axis, int) else 2 for axis in info.shape or ()] for info in inputs}
    if any(np.prod(shape, dtype=float) > 2**20 for shape in shapes.values()):
        return {}  # nobody would have such an array to give
    return {info.name: np.ones(shapes[info.name], info.dtype) for info in inputs}


def fields(message):
    """Every number and name in a message, as (container, key)."""
    for field, value in message.ListFields():
        many = not isinstance(value, int | float | str | bytes) and not hasattr(value, "ListFields")
        for index, item in enumerate(value if many else [value]):
            if hasattr(item, "ListFields"):
                yield from fields(item)
            if many:
                yield value, index
            elif not hasattr(item, "ListFields"):
                yield message, field.name


def damaged(data, rng):
    at = rng.randrange(len(data))
    middle = rng.choice([b"", rng.randbytes(1), bytes([data[at] ^ 1 << rng.randrange(8)]), data[at : at + 8]])
    return data[:at] + middle + (data[at + 1 :] if rng.random() < 0.9 else b"")


def mutated_model(rng):
    model = seed_model(rng.randrange(len(MODELS)))
    if rng.random() < 0.25:
        return damaged(model.SerializeToString(), rng)
    names = ["", *(name for node in model.graph.node for name in (*node.input, *node.output))]
    for _ in range(rng.choice([1, 1, 2])):
        # Most damage to the structure is caught on loading. Attributes and constants reach the compiler.
        parts = [*model.graph.initializer, *(attribute for node in model.graph.node for attribute in node.attribute)]
        numbers = [
            (values, i)
            for p in parts
            for values in (getattr(p, "ints", ()), getattr(p, "int64_data", ()))
            for i in range(len(values))
        ]
        numbers += [(part, "i") for part in parts if getattr(part, "type", None) == onnx.AttributeProto.INT]
        numbers += [(node, "op_type") for node in model.graph.node]
        parent, key = rng.choice(numbers if rng.random() < 0.6 else list(fields(model)))
        old = parent[key] if isinstance(key, int) else getattr(parent, key)
        if isinstance(key, int) and (hasattr(old, "ListFields") or rng.random() < 0.2):
            parent.append(old) if rng.random() < 0.3 else parent.pop(key)
            continue
        choices = {int: NUMBERS, float: [0.0, -1.0, 0.3, 1e30, np.nan, np.inf], str: names, bytes: [b"", b"cubic"]}
        new = rng.choice(OPERATORS if key == "op_type" else range(28) if "type" in str(key) else choices[type(old)])
        try:
            parent.__setitem__(key, new) if isinstance(key, int) else setattr(parent, key, new)
        except ValueError:  # the field cannot hold it
            continue
    return model.SerializeToString()


def try_model(data):
    with headrace.BlockingEngine.open(data) as engine:
        outputs = engine.run(batch_for(engine.inputs))
        assert [(name, array.dtype) for name, array in outputs.items()] == [(o.name, o.dtype) for o in engine.outputs]


def slots(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from slots(item)


def mutated_request(rng):
    """A body for the "text" model, and the length of its JSON."""
    binary = rng.random() < 0.5
    data = {"parameters": {"binary_data_size": 48}} if binary else {"data": [[0, 1, 2], [3, 4, 0]]}
    request = {
        "id": "1",
        "parameters": {"binary_data_output": False},
        "inputs": [{"name": "ids", "datatype": "INT64", "shape": [2, 3], **data}],
        "outputs": [{"name": "y", "parameters": {"binary_data": binary}}],
    }
    for _ in range(rng.choice([0, 1, 1, 2])):
        parent, key = rng.choice(list(slots(request)))
        parent.pop(key) if rng.random() < 0.2 else parent.__setitem__(key, copy.deepcopy(rng.choice(VALUES)))
    head = json.dumps(request).encode()
    body, length = head + np.int64([0, 1, 2, 3, 4, 0]).tobytes() * binary, str(len(head)) if binary else None
    if rng.random() < 0.1:
        length = str(rng.choice(NUMBERS))
    return damaged(body, rng) if rng.random() < 0.4 else body, length


def try_request(engine, body, length):
    from headrace.server import protocol

    inference = protocol.decode(body, length, ["y"])
    protocol.encode("text", inference, engine.run(inference.inputs))


def outcomes(seeds):
    """Even seeds mutate a model and odd ones a request. Anything but a result or a refusal is raised."""
    with ExitStack() as stack:
        engine = None
        for seed in seeds:
            rng = random.Random(seed)
            try:
                if seed % 2:
                    engine = engine or stack.enter_context(headrace.BlockingEngine.open(seed_model(1)))
                    try_request(engine, *mutated_request(rng))
                else:
                    try_model(mutated_model(rng))
                yield "result"
            except (headrace.ModelError, headrace.InputError) as error:  # a DeviceError means a kernel that is wrong
                yield type(error).__name__
            except Exception as error:
                error.add_note(f"python tests/mutations.py --seed {seed}")
                raise


def work(seeds):
    """Print a line for each seed, and leave at the first failure."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    try:
        for outcome in outcomes(seeds):
            if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 > PEAK_BYTES:
                sys.exit("the cap on memory was passed")
            print(outcome, flush=True)
            faulthandler.dump_traceback_later(SECONDS, exit=True)
    except Exception:
        sys.exit(traceback.format_exc(limit=-4))


def supervise(seed, count):
    """A crash or a hang ends only a worker, and the next starts after the seed at fault."""
    counts = Counter()
    while seed < count:
        stop = min(seed + 1000, count)
        worker = subprocess.run(
            [sys.executable, __file__, str(stop), "--from", str(seed), "--worker"], capture_output=True, text=True
        )
        counts.update(lines := worker.stdout.split())
        seed += len(lines)
        if worker.returncode:
            print(f"seed {seed} failed with status {worker.returncode}:\n{worker.stderr[-1500:]}", flush=True)
            counts["failed"] += 1
            seed += 1
        print(seed, dict(counts), flush=True)
    return counts["failed"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=10_000)
    parser.add_argument("--from", dest="start", type=int, default=0)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.seed is not None:
        print(*outcomes([args.seed]))
    elif args.worker:
        work(range(args.start, args.count))
    else:
        sys.exit(bool(supervise(args.start, args.count)))
