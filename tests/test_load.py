"""Models as they really come are read, and anything else is refused with its cause."""

import pickle
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.parser import parse_model

from headrace import BlockingEngine, limits
from headrace.errors import ModelError
from headrace.model import weights
from headrace.model.load import load

WEIGHT = np.random.default_rng(0).standard_normal((33, 40)).astype(np.float32)
HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def product():
    model = parse_model(HEADER + "g (float[n, 33] x) => (float[n, 40] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    return model


def weight_of(model):
    return model.graph.initializers["w"].const_value.numpy()


def save_external(folder, location="w.data"):
    onnx.save(product(), folder / "m.onnx", save_as_external_data=True, location="w.data")
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_a_path_bytes_and_a_proto_give_the_same_aligned_read_only_weights(tmp_path):
    proto = product()
    data = proto.SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data)
    for source in (tmp_path / "m.onnx", str(tmp_path / "m.onnx"), data, bytearray(data), proto):
        weight = weight_of(load(source))
        np.testing.assert_array_equal(weight, WEIGHT)
        assert weight.flags.aligned and not weight.flags.writeable
    assert proto.SerializeToString() == data


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint2, np.bool_, np.int64])
@pytest.mark.parametrize("raw", [True, False])
def test_every_way_of_storing_a_tensor_is_read(dtype, raw):
    array, model = np.array([[1, 0, 1, 1, 0]]).astype(dtype), product()
    tensor = numpy_helper.from_array(array, "w")
    model.graph.initializer[0].CopyFrom(tensor if raw else helper.make_tensor("w", tensor.data_type, (1, 5), array))
    np.testing.assert_array_equal(weight_of(load(model.SerializeToString())), array, strict=True)


def test_a_weight_without_its_data_is_refused():
    model = product()
    model.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(ModelError, match='"w" does not hold the data'):
        load(model)


@pytest.mark.parametrize("mapped", [False, True])
def test_overwriting_external_data_does_not_change_a_loaded_model(tmp_path, monkeypatch, mapped):
    monkeypatch.setattr(weights, "MAPPED_FROM_BYTES", 1 if mapped else 2**30)
    model = load(save_external(tmp_path))
    (tmp_path / "w.data").write_bytes(b"")
    np.testing.assert_array_equal(weight_of(model), WEIGHT)


def test_external_data_may_lie_past_two_gigabytes(tmp_path):
    model = onnx.load(save_external(tmp_path), load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == "offset").value = str(2**32 + 1)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "w.data").open("wb") as file:
        file.seek(2**32 + 1)
        file.write(WEIGHT.tobytes())
    np.testing.assert_array_equal(weight_of(load(tmp_path / "m.onnx")), WEIGHT)


def test_a_download_cache_of_links_into_one_store_is_read(tmp_path):
    (store := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    save_external(store)
    for name, blob in [("m.onnx", "1"), ("w.data", "2")]:
        (snapshot / name).symlink_to((store / name).rename(store / blob))
    np.testing.assert_array_equal(weight_of(load(snapshot / "m.onnx")), WEIGHT)


@pytest.mark.parametrize("location", ["../other.data", "{root}/other.data", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "other.data").write_bytes(WEIGHT.tobytes())
    (folder / "link").symlink_to(tmp_path / "other.data")
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(save_external(folder, location.format(root=tmp_path)))


def test_faults_in_external_data_are_named(tmp_path):
    path, data = save_external(tmp_path), tmp_path / "w.data"
    with pytest.raises(ModelError, match="open the model by its path"):
        load(path.read_bytes())
    for content, message in [(b"abc", "is truncated"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS")]:
        data.write_bytes(content)
        with pytest.raises(ModelError, match=message):
            load(path)
    data.unlink()
    with pytest.raises(ModelError, match=r"w\.data.*is missing"):
        load(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        ("m.onnx", product().SerializeToString()[:3000], "is truncated"),
        ("m.onnx", b"\n<!DOCTYPE html><html>", "web page"),
        ("m.onnx", b"some notes of mine", "not an ONNX model"),
        ("m.pkl", pickle.dumps({}), "pickle"),
        ("m.safetensors", (7).to_bytes(8, "little") + b'{"a":1}', "safetensors"),
        ("m.tflite", b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        ("m.mnn", b"\x20\0\0\0\0\0", "MNN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_told_for_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        load(tmp_path / name)


def test_a_wrong_path_or_object_is_explained(tmp_path):
    onnx.save(product(), tmp_path / "m.onnx")
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("data.pkl", b"")
    wrong = {tmp_path: "holds m.onnx", tmp_path / "no.onnx": "No such file", tmp_path / "m.pt": "PyTorch", 3: "got int"}
    for source, message in wrong.items():
        with pytest.raises(ModelError, match=message):
            load(source)


def test_a_file_cut_anywhere_is_refused():
    model = product()
    del model.opset_import[1]
    data = model.SerializeToString()
    for size in [*range(1, 80), *range(len(data) - 80, len(data))]:
        with pytest.raises(ModelError, match="truncated"):
            load(data[:size])


def test_functions_are_inlined_with_their_defaults_and_nodes_are_sorted():
    model = load(
        parse_model(
            f"""{HEADER} g (float[2] x) => (float[2] y) {{ y = local.F(t)  t = local.F<slope = 0.25>(x) }}
            {LOCAL} F <slope: float = 0.5> (a) => (b) {{ b = LeakyRelu<alpha: float = @slope>(a) }}"""
        )
    )
    assert [(node.op_type, node.attributes["alpha"].value) for node in model.graph] == [
        ("LeakyRelu", 0.25),
        ("LeakyRelu", 0.5),
    ]


def test_names_are_unique_across_subgraphs():
    model = load(
        parse_model(
            HEADER
            + """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
                then_branch = a () => (float[2] t) { t = Neg(x) },
                else_branch = b () => (float[2] t) { t = Abs(x) }> }"""
        )
    )
    names = [value.name for node in model.graph.all_nodes() for value in node.outputs]
    assert len(set(names)) == 3 and model.graph.outputs[0].name == "y"


def test_a_branch_may_return_a_tensor_from_outside_it():
    branches = "then_branch = a () => (float[2] x) {}, else_branch = b () => (float[2] t) { t = Abs(x) }"
    model = load(parse_model(f"{HEADER} g (bool c, float[2] x) => (float[2] y) {{ y = If(c) <{branches}> }}"))
    (returned,) = model.graph[0].attributes["then_branch"].value.outputs
    assert returned.producer().inputs == (model.graph.inputs[1],)


def test_an_initialiser_listed_as_an_input_is_a_default():
    model = parse_model(HEADER + "g (float[2] x, float[1] gain = {3}) => (float[2] y) { y = Mul(x, gain) }")
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "n"
    with BlockingEngine.open(model) as engine:
        assert [info.name for info in engine.inputs] == ["x"]
        assert engine.run([1, 2])["y"].tolist() == [3, 6]
        assert engine.run({"x": [1, 2], "gain": [5, 7]})["y"].tolist() == [5, 14]


def test_an_old_exporters_weights_are_not_inputs_and_negative_sizes_are_unknown():
    proto = product()
    proto.ir_version = 3
    proto.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, WEIGHT.shape))
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    (x,) = load(proto).graph.inputs
    assert (x.name, x.shape[0].value, x.shape[1]) == ("x", None, 33)


def sparse_product(indices, shape):
    model = product()
    del model.graph.initializer[:]
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), shape)
    )
    return model


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initialisers_become_dense(indices):
    np.testing.assert_array_equal(weight_of(load(sparse_product(indices, (2, 3)))), [[0, 5, 0], [0, 0, 7]])


def calls(levels, width):
    body = " ".join(f"t{i + 1} = local.F{{next}}(t{i})" for i in range(width))
    functions = [f"{LOCAL} F{n} (t0) => (t{width}) {{ {body.format(next=n + 1)} }}" for n in range(levels)]
    return parse_model(HEADER + "g (float[2] x) => (float[2] y) { y = local.F0(x) }" + "\n".join(functions))


def test_a_tiny_model_past_a_limit_is_refused_by_name():
    huge_weight = product()
    huge_weight.graph.initializer[0].dims[:] = [2**20, 2**20]
    for model, message in [
        (huge_weight, "on tensor size"),
        (parse_model(HEADER + "g (float[99999, 99999] x) => (float[] y) { y = Neg(x) }"), "on tensor size"),
        (sparse_product([1, 5], (2**15, 2**15)), "sparse tensors expand"),
        (calls(limits.NESTING + 1, 1), "on nesting"),
        (calls(12, 10), "500,000 nodes"),
    ]:
        with pytest.raises(ModelError, match=message):
            load(model)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg(z)", 'reads "z", which nothing defines'),
        ("y = Neg(x) y = Abs(x)", '"y" is defined twice'),
        ("t = Neg(x)", 'nothing defines the output "y"'),
        ("y = Add(x)", "has 1 inputs, expected at least 2"),
        ("y = Cast(x)", 'lacks the attribute "to"'),
        ("y = Softmax<axis = 1.5>(x)", "of type FLOAT, expected a value of INT"),
        ("y = Softmax<axes = 1>(x)", 'has the attribute "axes"'),
        ("y = Swish(x)", "newer than the model's operator set"),
        ("t = Neg(y) y = Neg(t)", "cycle"),
    ],
)
def test_a_broken_graph_is_refused(body, message):
    with pytest.raises(ModelError, match=message):
        load(parse_model(f"{HEADER} g (float[2] x) => (float[2] y) {{ {body} }}"))


@pytest.mark.parametrize("grow", ["ConstantOfShape(s)", "Expand(x, s)", "Tile(x, s)"])
def test_a_tiny_model_that_computes_a_huge_tensor_is_refused(grow):
    graph = f"g (float[1, 1] x) => (float y) <int64[2] s = {{999999, 999999}}> {{ t = {grow} y = ReduceSum(t) }}"
    with pytest.raises(ModelError, match="past the limit"), BlockingEngine.open(parse_model(HEADER + graph)) as engine:
        engine.run([[1]])
