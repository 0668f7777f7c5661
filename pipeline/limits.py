"""Every stated limit. Each is far above what real models and clients need, and is refused by name."""

import math
from collections.abc import Sequence

from headrace.errors import Error, ModelError
from headrace.kernels.language.tensor import MAX_ELEMENTS

MODEL_FILE_BYTES = 2**31 - 1  # protobuf's own limit; larger models keep their weights as external data
WEIGHT_BYTES = 2**40  # all of a model's external data
NODES = 500_000  # once local functions are inlined
NESTING = 24  # subgraphs and function calls inside one another
RANK = 32
TENSOR_ELEMENTS = MAX_ELEMENTS  # just under 2**31
EXPANDED_BYTES = 2**30  # all of a model's sparse tensors, once dense
LOOP_TRIPS = 2**20  # of one Loop or Scan, so that one that never ends does not keep its slot
REQUEST_BYTES = 2**28  # the server's default for one request body
BUFFERED_REQUEST_BYTES = 2**31  # the bodies of all requests being served
REQUEST_PAUSE_SECONDS = 60  # between two pieces of a body
DRAIN_SECONDS = 30  # for requests under way, once the server is told to stop


def check_shape(what: str, shape: Sequence[int], error: type[Error] = ModelError) -> None:
    """Refuse a shape that no tensor may have, before anything is allocated for it."""
    if len(shape) > RANK:
        raise error(f"{what} has {len(shape)} axes, past the limit of {RANK} on rank")
    if any(size < 0 for size in shape):
        raise error(f"{what} has a negative size in its shape {tuple(shape)}")
    # An empty axis does not excuse the others: strides and reductions still multiply them.
    if math.prod(max(int(size), 1) for size in shape) > TENSOR_ELEMENTS:
        raise error(f"{what} has shape {tuple(shape)}, past the limit of {TENSOR_ELEMENTS:,} elements on tensor size")
