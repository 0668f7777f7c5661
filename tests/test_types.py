"""Every element type is read, written and converted as ml_dtypes and NumPy do it."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from text_models import opened, run

SMALL_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
SMALL_FLOATS += ["float6_e2m3fn", "float6_e3m2fn"] * hasattr(ir.DataType, "FLOAT6E2M3")
INTEGERS = [np.int8, np.uint8, np.int16, np.uint32, np.int32, np.int64, np.uint64]
OPSET = onnx.defs.onnx_opset_version()
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def cast(x, dtype, attributes=""):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return run(f"y = Cast<to={code}{attributes}>(x)", {"x": x}, dtype=dtype, opset=OPSET)


def every_value(dtype):
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)


@pytest.mark.parametrize("name", [*SMALL_FLOATS, "bfloat16", "float16", "float8_e8m0fnu"])
def test_every_value_of_a_narrow_float_is_read(name):
    x = every_value(np.dtype(name))
    np.testing.assert_array_equal(cast(x, np.float32), x.astype(np.float32))


@pytest.mark.parametrize("name", [*SMALL_FLOATS, "bfloat16", "float16"])
def test_a_cast_rounds_to_the_nearest_even_on_and_around_every_tie(name):
    values = np.unique(every_value(np.dtype(name)).astype(np.float32))
    values = values[np.isfinite(values)].astype(float)
    ties = np.float32((values[1:] + values[:-1]) / 2)
    x = np.concatenate(
        [values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), values * 1.1], dtype=np.float32
    )
    x = np.append(x, np.float32([np.inf, -np.inf, -0.0, 3e38, *[np.nan] * (ml_dtypes.finfo(name).bits >= 8)]))
    found, expected = cast(x, name, ", saturate=0").astype(np.float32), x.astype(name).astype(np.float32)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        (', round_mode="up"', [2.0**-127, 1, 2, 2, 2.0**127, np.nan]),
        (', round_mode="down"', [2.0**-127, 1, 1, 1, 2.0**127, np.nan]),
        (', round_mode="nearest", saturate=0', [np.nan, 1, 1, 2, np.nan, np.nan]),
    ],
)
def test_a_cast_to_a_power_of_two(attributes, expected):
    found = cast(np.float32([0, 1, 1.25, 1.5, np.inf, np.nan]), "float8_e8m0fnu", attributes)
    np.testing.assert_array_equal(found.astype(float), expected)


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_narrow_integers_wrap(name):
    x = np.arange(-20, 21, dtype=np.int32)
    np.testing.assert_array_equal(cast(x, name), x.astype(name))
    np.testing.assert_array_equal(cast(x.astype(name), np.int32), x.astype(name).astype(np.int32))


@pytest.mark.parametrize("name", ["int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "uint16"])
def test_floats_wrap_into_small_integers_as_inputs_and_as_weights(name):
    x = np.append(np.arange(-20, 21, 0.75), [-70000, -200, 300, 70000]).astype(np.float32)
    expected = x.astype(np.int32).astype(name)
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))
    np.testing.assert_array_equal(cast(x, name), expected)
    np.testing.assert_array_equal(run(f"y = Cast<to={code}>(x)", {}, {"x": x}, dtype=name, opset=OPSET), expected)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_at_the_limits_and_division_by_zero(dtype):
    limits = np.iinfo(dtype)
    values = sorted(each for each in {limits.min, -7, -1, 0, 1, 3, 7, limits.max} if each >= limits.min)
    a, b = (each.ravel() for each in np.meshgrid(*[np.array(values, dtype)] * 2))
    body = (
        "div = Div(a, b) mod = Mod(a, b) rest = Mod<fmod=1>(a, b) sign = Sign(a) top = Max(a, b) xor = BitwiseXor(a, b)"
    )
    with opened(
        body, {"a": a, "b": b}, outputs=dict.fromkeys(["div", "mod", "rest", "sign", "top", "xor"], dtype)
    ) as engine:
        found = engine.run({"a": a, "b": b})
    expected = [(a - np.fmod(a, b)) // b, np.mod(a, b), np.fmod(a, b), np.sign(a), np.maximum(a, b), a ^ b]
    np.testing.assert_array_equal(list(found.values()), expected)


def test_integer_powers_are_exact():
    base, exponent = np.array([3, -3, 10, 1, -1, 5, 0]), np.array([39, 5, 18, -4, -3, -1, 0])
    found = run("y = Pow(a, b)", {"a": base, "b": exponent}, dtype=np.int64)
    assert found.tolist() == [3**39, -243, 10**18, 1, -1, 0, 1]
