import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxopt import OnnxoptError
from onnxopt.inputs.generation import generate_feeds
from onnxopt.inputs.samples import read_feeds
from tests.support.builder import Builder
from tests.support.checking import get_checked_feeds


@pytest.fixture
def text_model():
    """Inputs: tokens, token types (a table of two), a mask and features."""
    b = Builder(17, sizes=[{"B": 1, "S": 1}])
    ids, types, mask = (
        b.input_with_values(["B", "S"], np.zeros((1, 1), np.int64)) for _ in range(3)
    )
    features = b.input("B", "S", 4)
    flat = b.op("Reshape", b.op("Cast", ids, to=6), b.ints(-1))
    outputs = b.op("Gather", b.weight(300, 4), flat), b.op("Gather", b.weight(2, 4), types)
    model = b.build_case(*outputs, b.op("Cast", mask, to=1), b.op("Neg", features)).model
    return model, (ids, types, mask, features)


def test_generate_feeds_varies_shapes_consistently(text_model):
    feeds = generate_feeds(text_model[0])
    shapes = [{x.shape[:2] for x in feed.values()} for feed in feeds]
    assert all(len(shape) == 1 for shape in shapes)
    batches, lengths = zip(*(shape.pop() for shape in shapes), strict=True)
    assert min(len(set(batches)), len(set(lengths))) >= 3


def test_generate_feeds_spans_embedding_tables(text_model):
    model, (ids, types, _, _) = text_model
    seen = {n: np.concatenate([f[n].ravel() for f in generate_feeds(model)]) for n in (ids, types)}
    assert 0 <= seen[ids].min() < 50 < 250 < seen[ids].max() < 300
    assert set(seen[types]) == {0, 1}


def test_generate_feeds_varies_mask_padding(text_model):
    model, (_, _, mask, _) = text_model
    full, right, left, gapped = (feed[mask] for feed in generate_feeds(model))
    assert full.all()
    assert (np.diff(right) <= 0).all() and right[:, 0].all() and not right[:, -1].any()
    assert (np.diff(left) >= 0).all() and left[:, -1].all() and not left[:, 0].any()
    assert {-1, 1} <= set(np.diff(gapped).ravel())


def test_generate_feeds_applies_shape_to_same_named_axes(text_model):
    model, (ids, _, _, features) = text_model
    assert {f[features].shape for f in generate_feeds(model, {ids: (8, 128)})} == {(8, 128, 4)}
    with pytest.raises(OnnxoptError, match="is float32 BxSx4, so its shape cannot be 1x2x3"):
        generate_feeds(model, {features: (1, 2, 3)})
    with pytest.raises(OnnxoptError, match="but the inputs are"):
        generate_feeds(model, {"nothing": (1,)})


def test_generate_feeds_gives_images_three_channels():
    b = Builder(17, sizes=[dict.fromkeys("NCHW", 1)])
    x = b.input(*"NCHW")
    assert generate_feeds(b.build_case(b.op("Neg", x)).model)[0][x].shape == (1, 3, 224, 224)


def test_read_feeds_converts_dtypes(text_model, tmp_path):
    model, names = text_model
    arrays = [np.ones((1, 2), np.int32), [[0, 1]], np.ones((1, 2), bool), np.full((1, 2, 4), 0.1)]
    np.savez_compressed(tmp_path / "in.npz", **dict(zip(names, arrays, strict=True)))
    (feed,) = read_feeds(model, [tmp_path / "in.npz"])
    assert [feed[name].dtype for name in names] == [np.int64] * 3 + [np.float32]
    assert feed[names[1]].tolist() == [[0, 1]]


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_read_feeds_maps_unnamed_array_to_only_input(save, tmp_path):
    b = Builder(17)
    x = b.input(2)
    save(tmp_path / "in", np.array([1, 2]))
    assert read_feeds(b.build_case(b.op("Neg", x)).model, tmp_path.iterdir())[0][x].tolist() == [
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("index", "array", "message"),
    [
        (0, [[0.5]], "must fit int64 BxS, but the given inputs has float64 1x1"),
        (0, [["a"]], "must fit"),
        (3, np.zeros((1, 1, 5)), "must fit float32 BxSx4"),
        (3, np.full((1, 1, 4), 1e300), "must fit"),
        (3, None, "is missing"),
    ],
)
def test_read_feeds_names_invalid_input(text_model, index, array, message):
    model, names = text_model
    feed = generate_feeds(model)[0] | {names[index]: array}
    with pytest.raises(OnnxoptError, match=f"{names[index]}.*{message}"):
        read_feeds(model, [{name: x for name, x in feed.items() if x is not None}])


def test_read_feeds_rejects_pickles(text_model, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.array([{}], object))
    with pytest.raises(OnnxoptError, match="no plain NumPy arrays"):
        read_feeds(text_model[0], [tmp_path / "in.npz"])


def clear_axis_names(model):
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.Clear()
    return model


@pytest.mark.parametrize("channels_last", [False, True])
def test_generated_images_fit_first_conv_and_vary_aspect_ratio(channels_last):
    b = Builder(17, sizes=[{"N": 1, "C": 5, "H": 8, "W": 8}])
    x = b.input(*("NHWC" if channels_last else "NCHW"))
    image = b.op("Transpose", x, perm=[0, 3, 1, 2]) if channels_last else x
    feeds = get_checked_feeds(
        clear_axis_names(b.build_case(b.conv(b.op("Sub", image, 0.5), 5, 2)).model)
    )
    image_sizes = [feed[x].shape[1:3] if channels_last else feed[x].shape[2:] for feed in feeds]
    assert image_sizes == [(224, 224), (64, 96), (96, 32), (45, 37)]


def test_generated_images_fit_skip_connections():
    b = Builder(17, sizes=[{"N": 1, "H": 64, "W": 64}])
    x = b.input("N", 1, "H", "W")
    small = b.op("MaxPool", x, kernel_shape=[64, 64], strides=[64, 64])
    concatenated = b.op("Concat", x, b.op("Resize", small, "", b.const([1, 1, 64, 64])), axis=1)
    assert [feed[x].shape[2] for feed in get_checked_feeds(b.build_case(concatenated).model)] == [
        256,
        128,
        128,
        64,
    ]


def test_generated_waveforms_cover_a_frame():
    b = Builder(17, sizes=[{"N": 1, "T": 400}])
    waveform = b.op("Unsqueeze", b.input("N", "T"), b.ints(1))
    frames = b.conv(waveform, 1, 2, [400], strides=[320], pads=[0, 0])
    assert len(get_checked_feeds(b.build_case(frames).model)) == 4


@pytest.mark.parametrize("batch_first", [False, True])
def test_generated_lstm_states_and_lengths_fit_sequences(batch_first):
    b = Builder(17, sizes=[{"B": 2, "S": 3}])
    hidden, cell = b.input(1, "B", 8), b.input(1, "B", 8)
    lengths = b.input_with_values(["B"], np.array([3, 1]))
    x = b.input(*("BS" if batch_first else "SB"), 4)
    steps = b.op("Transpose", x, perm=[1, 0, 2]) if batch_first else x
    operands = *b.lstm_params(4, 8), b.op("Cast", lengths, to=6), hidden, cell
    model = b.build_case(b.op("LSTM", steps, *operands, hidden_size=8)).model
    feeds = get_checked_feeds(clear_axis_names(model))
    assert [feed[lengths].tolist() for feed in feeds] == [[7], [10, 3], [11, 7, 3], [259]]


def test_generated_positions_follow_kv_cache():
    def make_value_info(name, element_type, *dims):
        return helper.make_tensor_value_info(name, element_type, dims)

    inputs = [
        make_value_info("position_ids", 7, "s0", "s1"),
        make_value_info("attention_mask", 7, "s0", "s2"),
        make_value_info("encoder_attention_mask", 7, "s0", "s3"),
        make_value_info("past.0.key", 1, "s0", 2, "s4", 8),
        make_value_info("past.0.encoder.key", 1, "s0", 2, "s3", 8),
    ]
    feed = generate_feeds(helper.make_model(helper.make_graph([], "g", inputs, [])))[1]
    assert [x.shape[1 if x.ndim == 2 else 2] for x in feed.values()] == [10, 15, 10, 5, 10]
    assert feed["position_ids"][1].tolist() == list(range(5, 15))


@pytest.fixture
def two_inputs():
    b = Builder(17)
    first, second = b.input(2), b.input_with_values([3], np.zeros(3, np.int64))
    return b.build_case(b.op("Neg", first), b.op("Neg", second)).model


@pytest.mark.parametrize("names", [("", ""), ("input_1", "input_2"), ("stale", "names")])
def test_read_feeds_reads_onnx_test_data_directory(two_inputs, tmp_path, names):
    arrays = np.array([0.5, 2]), np.arange(3, dtype=np.int32)
    for index, (array, name) in enumerate(zip(arrays, names, strict=True)):
        onnx.save_tensor(numpy_helper.from_array(array, name), tmp_path / f"input_{index}.pb")
    onnx.save_tensor(numpy_helper.from_array(arrays[0], "result"), tmp_path / "output_0.pb")
    (feed,) = read_feeds(two_inputs, tmp_path)
    assert {n: x.tolist() for n, x in feed.items()} == {"input_1": [0.5, 2], "input_2": [0, 1, 2]}
    with pytest.raises(OnnxoptError, match=r"'input_2' \(int64 3\) is missing from"):
        read_feeds(two_inputs, tmp_path / "input_0.pb")


def test_read_feeds_reads_directory_of_arrays(two_inputs, tmp_path):
    np.save(tmp_path / "input_1.npy", np.array([1, 2], ">f8"))
    np.save(tmp_path / "input_2.npy", np.array([3, 4, 5], np.uint8))
    assert [x.tolist() for x in read_feeds(two_inputs, tmp_path)[0].values()] == [[1, 2], [3, 4, 5]]


@pytest.mark.parametrize("name", ["in.pb", "in.npy", "in.npz", "in.csv"])
@pytest.mark.parametrize("content", [b"", b"1,2\n", b"\x93NUMPY\x01", b"PK\x03\x04junk"])
def test_read_feeds_reports_unreadable_file(two_inputs, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OnnxoptError, match=f"Cannot read .*{name}: it holds no"):
        read_feeds(two_inputs, tmp_path / name)


@pytest.mark.parametrize(
    ("saved", "element_type", "expected"),
    [
        (np.array([1.5, -2], helper.tensor_dtype_to_np_dtype(16)), 16, [1.5, -2]),
        (np.array(["né", "b"]), 8, ["né", "b"]),
        (np.array(["né".encode(), b"b"]), 8, ["né", "b"]),
    ],
)
def test_read_feeds_restores_bfloat16_and_strings(tmp_path, saved, element_type, expected):
    x = helper.make_tensor_value_info("x", element_type, [2])
    np.savez(tmp_path / "in.npz", x=saved)
    (feed,) = read_feeds(
        helper.make_model(helper.make_graph([], "g", [x], [x])), tmp_path / "in.npz"
    )
    assert feed["x"].tolist() == expected
