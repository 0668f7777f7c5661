"""Recurrent layers, attention, and the operators that ONNX Runtime's optimisers write."""

import numpy as np
import pytest
from single_node import Fixed, Node, assert_close, normal, weight

import headrace

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(kind, units, steps=6, batch=3, lengths=None, direction="forward", stateful=False, **attributes):
    directions, rows = 1 + (direction == "bidirectional"), GATES[kind] * units
    weights = [
        weight(directions, rows, 5),
        weight(directions, rows, units, scale=units**-0.5),
        weight(directions, 2 * rows),
    ]
    states = [normal(directions, batch, units) for _ in range(1 + (kind == "LSTM"))] if stateful else []
    peepholes = [weight(directions, 3 * units)] if stateful and kind == "LSTM" else []
    operands = [normal(steps, batch, 5), *weights, lengths and np.int32(lengths), *states, *peepholes]
    return Node(kind, *operands, outputs=2 + (kind == "LSTM"), hidden_size=units, direction=direction, **attributes)


@pytest.mark.parametrize(
    "node",
    [
        layer("RNN", 1),
        layer("GRU", 33, stateful=True),
        layer("GRU", 16, batch=19, linear_before_reset=1),
        layer("LSTM", 50, stateful=True),
    ],
    ids=repr,
)
def test_recurrent_layer_matches_the_reference_in_float64(node):
    node.check(node.in_float64())


@pytest.mark.parametrize(
    "node",
    [
        layer("LSTM", 20, lengths=[6, 1, 4], direction="bidirectional", stateful=True),
        layer("LSTM", 7, direction="reverse", clip=0.7, input_forget=1),
        layer("GRU", 7, lengths=[2, 6, 5], direction="bidirectional", stateful=True),
        layer(
            "RNN",
            9,
            direction="bidirectional",
            activations=["LeakyRelu", "ScaledTanh"],
            activation_alpha=[0.2, 1.5],
            activation_beta=[0.5],
        ),
    ],
    ids=repr,
)
def test_recurrent_options_match_onnx_runtime(node):
    node.check(node.in_onnx_runtime())


def test_a_recurrent_layer_in_half_precision():
    node = layer("LSTM", 160, steps=30)
    node.check(node.in_float64(), 1e-2, precision="fp16")


def test_a_new_sequence_length_launches_and_compiles_no_more(tmp_path):
    short = layer("LSTM", 16, steps=33, batch=1, free=[0])
    long = Node("LSTM", normal(61, 1, 5), *short.operands[1:], outputs=3, hidden_size=16)
    with short.open(cache_dir=tmp_path) as engine:
        engine.run(short.batch())
        before = engine.statistics()
        assert_close(engine.run(long.batch()).values(), long.in_float64())
        after = engine.statistics()
    assert (after.programs_compiled, after.launches) == (before.programs_compiled, 2 * before.launches)


def test_a_length_past_the_input_fails_its_call():
    node = layer("GRU", 4, lengths=[1, 7, 2])
    with node.open() as engine, pytest.raises(headrace.InputError, match="sequence length"):
        engine.run(node.batch())


Q, KV, PAST, TOKENS = normal(2, 4, 5, 16), normal(2, 2, 5, 16), normal(2, 2, 3, 16), normal(2, 5, 32)
ANGLES, PLACES = [weight(9, 4), weight(9, 4)], np.int64([[0, 1, 2, 3, 4], [8, 1, 1, 7, 0]])


@pytest.mark.parametrize(
    "node",
    [
        Node("Attention", Q, KV, -KV, None, PAST, PAST * 2, outputs=3, is_causal=1, opset=23, free=[0, 2]),
        Node("Attention", Q, KV, -KV, np.tri(5, k=-1, dtype=bool), softcap=2.0, opset=23),
        Node("Attention", TOKENS, TOKENS, -TOKENS, normal(2, 1, 5, 5), q_num_heads=2, kv_num_heads=2, opset=23),
        Node("RotaryEmbedding", Q, *ANGLES, PLACES, rotary_embedding_dim=8, opset=23),
        Node("RotaryEmbedding", TOKENS, *ANGLES, PLACES, num_heads=4, interleaved=1, opset=23),
    ],
    ids=repr,
)
def test_attention_matches_the_reference_in_float64(node):
    node.check(node.in_float64())


def microsoft(kind, *operands, **attributes):
    return Node(f"com.microsoft.{kind}", *operands, **attributes)


def grouped(x, last_positions, total, past, **attributes):
    angles = [weight(9, 8), weight(9, 8)] if "do_rotary" in attributes else []
    operands = [np.tile(x, 2), -x, x * 2, past, -past, last_positions, Fixed(total, np.int32), *angles]
    return microsoft("GroupQueryAttention", *operands, outputs=3, num_heads=4, kv_num_heads=2, **attributes)


PROJECTION, MASK = [weight(32, 96, scale=0.2), weight(96)], np.int32([[1, 1, 1, 0, 0], [1] * 5])
TABLES = [weight(9, 32), weight(7, 32), weight(2, 32), weight(32), weight(32)]


@pytest.mark.parametrize(
    "node",
    [
        microsoft("Attention", TOKENS, *PROJECTION, np.int32([3, 5]), num_heads=2),
        microsoft("Attention", TOKENS, *PROJECTION, np.int32([4, 5, 1, 0]), None, normal(1, 4, 5, 5), num_heads=4),
        microsoft(
            "Attention", TOKENS, *PROJECTION, None, normal(2, 2, 2, 3, 16), outputs=2, num_heads=2, unidirectional=1
        ),
        microsoft("MultiHeadAttention", TOKENS, -TOKENS, TOKENS * 2, weight(96), MASK, num_heads=2),
        microsoft(
            "MultiHeadAttention",
            TOKENS,
            TOKENS,
            -TOKENS,
            None,
            None,
            None,
            PAST,
            -PAST,
            outputs=3,
            num_heads=2,
            unidirectional=1,
        ),
        grouped(TOKENS[:, :1], np.int32([3, 2]), 4, PAST, do_rotary=1),
        grouped(TOKENS[:1], np.int32([7]), 8, PAST[:1], local_window_size=3, softcap=2.0),
        grouped(TOKENS, np.int32([4, 4]), 5, PAST[:, :, :0], do_rotary=1, rotary_interleaved=1),
        microsoft("EmbedLayerNormalization", np.int32(PLACES), MASK, *TABLES, MASK, outputs=3),
        microsoft("SkipLayerNormalization", TOKENS, normal(2, 5, 32), weight(32), weight(32), weight(32)),
        microsoft("SkipSimplifiedLayerNormalization", TOKENS, normal(2, 5, 32), weight(32)),
        microsoft("BiasGelu", TOKENS, weight(32)),
        microsoft("FastGelu", TOKENS, weight(32)),
        microsoft("QuickGelu", TOKENS),
        microsoft("FusedMatMul", normal(5, 2, 32), TOKENS, alpha=0.5, transBatchA=1, transB=1),
        microsoft("FusedGemm", TOKENS[0], weight(32, 3), weight(3), activation="LeakyRelu", activation_alpha=0.3),
        microsoft("FusedConv", Q, weight(3, 4, 2, 2), weight(3), activation="Clip", activation_params=[0.0, 2.0]),
        microsoft("RotaryEmbedding", TOKENS, Fixed([3]), *ANGLES),
    ],
    ids=repr,
)
def test_onnx_runtimes_own_operators_match_it(node):
    node.check(node.in_onnx_runtime())
