"""What stands between convolutions must not force a change of layout."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.builder import Builder
from tests.support.networks import (
    IMAGE_SIZES,
    REGION_BLOCKS,
    add_dense_layer,
    start_image_model,
)
from tests.support.running import (
    join_reasons,
    list_epilogues,
    list_fused_ops,
    list_specs,
    list_standard_ops,
    rewrite_and_verify,
)


def count_transposes(result):
    specs = [s for s in list_specs(result.model) if getattr(s, "output_layout", None)]
    fused_count = sum(spec.input_layout != spec.output_layout for spec in specs)
    return fused_count + list_standard_ops(result).count("Transpose")


def rewrite_between_convs(add_block, outputs=32, **options):
    """The only layout transpose should be that of the last result."""
    b, x = start_image_model(**options)
    return rewrite_and_verify(b.build_case(b.conv(add_block(b, b.conv(x, 32, 32)), outputs, 32)))


@pytest.mark.parametrize("name", REGION_BLOCKS)
def test_region_spans_block(name):
    add_block, remaining = REGION_BLOCKS[name]
    result = rewrite_between_convs(add_block)
    assert (count_transposes(result), list_standard_ops(result)) == (1, remaining)


def test_pointwise_fuses_norm_and_activation_after_concat():
    assert "mul.column,add.column,relu" in list_epilogues(rewrite_between_convs(add_dense_layer))


@pytest.mark.parametrize(
    "shape", [(), (1,), (12,), (9, 1), (32, 9, 12), (2, 1, 1, 1), (3, 1, 1, 1, 1)]
)
@pytest.mark.parametrize("constant", [True, False])
def test_region_keeps_operand_axes(shape, constant):
    b = Builder(17)
    y = b.conv(b.input(1, 32, 9, 12), 32, 32)
    result = rewrite_and_verify(
        b.build_case(b.op("Sub", (b.param if constant else b.input)(*shape), y))
    )
    assert "Conv" in list_fused_ops(result)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.data())
def test_pool_matches_onnxruntime(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    kernel, op = [pick(1, 2, 3, 5), pick(2, 3, 4)], pick("MaxPool", "AveragePool")
    options = {"kernel_shape": kernel, "strides": [pick(1, 2, 3), pick(1, 2)]}
    options |= {"auto_pad": pick("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}
    if options["auto_pad"] == "NOTSET":
        options |= {"pads": [pick(*range(size)) for size in kernel * 2], "ceil_mode": pick(0, 1)}
    else:  # onnxruntime fails on a pad that would be negative
        options["strides"][0] = min(options["strides"][0], kernel[0])
    if op == "AveragePool":
        options["count_include_pad"] = pick(0, 1)
    result = rewrite_between_convs(lambda b, x: b.op(op, x, **options), opset=pick(11, 19, 22))
    assert ("Pool" in list_fused_ops(result)) != ("runtimes disagree" in join_reasons(result))


@pytest.mark.parametrize("options", [{"dilations": [2, 2]}, {"outputs": 2}])
def test_pool_rejects_dilations_and_indices(options):
    b, x = start_image_model()
    count = options.pop("outputs", 1)
    pooled = b.multi_output_op("MaxPool", count, b.conv(x, 32, 32), kernel_shape=[2, 2], **options)
    assert list_standard_ops(rewrite_and_verify(b.build_case(*pooled))) == ["MaxPool"]


@pytest.mark.parametrize("opset", [11, 13, 19])
@pytest.mark.parametrize(
    ("mode", "coordinates", "rounding", "by_factor", "by_size"),
    [
        ("nearest", "asymmetric", "floor", True, True),
        ("nearest", "half_pixel", "round_prefer_floor", True, False),
        ("nearest", "half_pixel", "floor", False, False),
        ("nearest", "asymmetric", "round_prefer_floor", False, False),
        ("linear", "half_pixel", "floor", True, True),
        ("linear", "pytorch_half_pixel", "floor", True, False),
        ("linear", "align_corners", "floor", True, True),
        ("linear", "asymmetric", "floor", False, False),
        ("cubic", "half_pixel", "floor", False, False),
    ],
)
def test_resize_fuses_supported_modes(opset, mode, coordinates, rounding, by_factor, by_size):
    def resize(b, x, *target):
        options = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        return b.op("Resize", x, b.const([]), *target, mode=mode, **options)

    def resize_by_scales(b, x):
        return resize(b, x, b.const([1, 1, 3, 2]))

    def resize_by_sizes(b, x):
        leading = b.op("Slice", b.op("Shape", x), b.ints(0), b.ints(2))
        sizes = b.op("Concat", leading, b.ints(1, 17), axis=0)
        return resize(b, x, b.const([]) if opset < 13 else "", sizes)

    for add_block, fuses in (resize_by_scales, by_factor), (resize_by_sizes, by_size):
        result = rewrite_between_convs(add_block, opset=opset)
        assert ("Resize" in list_fused_ops(result), count_transposes(result)) == (
            fuses,
            1 if fuses else 2,
        )


def test_resize_reads_size_from_another_pyramid_level():
    b, x = start_image_model()
    fine = b.conv(x, 32, 32, strides=[2, 2])
    lateral, coarse = b.conv(fine, 32, 32), b.conv(fine, 32, 32, strides=[2, 2])
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    upscaled = b.op("Resize", coarse, "", "", b.op("Shape", lateral), **options)
    result = rewrite_and_verify(b.build_case(b.op("Add", lateral, upscaled)))
    assert "add.column,add.tensor" in list_epilogues(result)
    assert count_transposes(result) == 1


@pytest.mark.parametrize("height", [12, "h"])
def test_region_spans_pad_computed_in_floating_point(height):
    b = Builder(17, sizes=IMAGE_SIZES)
    x = b.input("n", 32, height, 9)
    for _ in range(3):
        size = b.op("Cast", b.op("Gather", b.op("Shape", x), b.ints(2)), to=1)
        pad = b.op("Cast", b.op("Ceil", b.op("Div", size, 8.0)), to=7)
        pads = b.op("Concat", b.ints(0, 0, 0, 0, 0, 0), pad, b.ints(0), axis=0)
        x = b.op("Relu", b.conv(b.op("Pad", x, pads), 32, 32))
    result = rewrite_and_verify(b.build_case(x))
    assert list_epilogues(result).count("add.column,relu") == 3
    assert height == "h" or (count_transposes(result), list_standard_ops(result)) == (1, [])


def test_region_turns_patches_into_tokens_without_transpose():
    b = Builder(17, sizes=IMAGE_SIZES)
    patches = b.conv(b.input("n", 3, 8, 12), 3, 64, (4, 4), strides=[4, 4], pads=[0] * 4)
    frames = b.op("Relu", b.conv(b.input("n", 20, "w"), 20, 64, (3,)))
    images = b.op("Reshape", patches, b.ints(0, 64, -1)), frames
    result = rewrite_and_verify(
        b.build_case(*(b.op("Transpose", x, perm=[0, 2, 1]) for x in images))
    )
    assert (list_fused_ops(result), count_transposes(result)) == (
        ["Conv", "Conv", "View", "View"],
        0,
    )


def test_region_transposes_before_flatten_of_several_pixels():
    b = Builder(17)
    result = rewrite_and_verify(b.build_case(b.op("Flatten", b.conv(b.input(2, 32, 2, 2), 32, 32))))
    assert count_transposes(result) == 1


def test_region_removes_transposes_of_nhwc_export():
    b = Builder(13, sizes=IMAGE_SIZES)
    x = b.op("Transpose", b.input("n", "h", "w", 32), perm=[0, 3, 1, 2])
    y = b.op("Relu", b.op("Transpose", b.conv(x, 32, 32), perm=[0, 2, 3, 1]))
    result = rewrite_and_verify(b.build_case(y))
    assert (list_epilogues(result), list_standard_ops(result)) == (["add.column,relu"], [])


def test_region_intermediate_may_be_an_output():
    b, x = start_image_model(dtype=np.float16)
    inner = b.conv(x, 32, 32)
    result = rewrite_and_verify(b.build_case(inner, b.conv(b.op("Relu", inner), 32, 32)))
    assert count_transposes(result) == 2


@pytest.mark.parametrize(
    ("channels", "kernel", "groups", "activation", "fuses"),
    [
        (64, (3,), 64, "Relu", False),
        (32, (1,), 1, "Relu", True),
        (32, (1, 1), 1, "Relu", False),
        (32, (1, 1), 1, "HardSwish", True),
        (64, (1, 1), 1, "Relu", True),
        (64, (7, 7), 64, "Relu", False),
        (3, (7, 7), 1, "HardSwish", False),
        (24, (3, 3), 2, "Relu", False),
        (32, (3, 3), 2, "Relu", True),
        (32, (3, 3), 4, "Relu", True),
    ],
)
def test_region_is_rejected_if_slower(channels, kernel, groups, activation, fuses):
    b = Builder(17)
    y = b.conv(b.input(1, channels, *[8] * len(kernel)), channels, channels, kernel, group=groups)
    result = rewrite_and_verify(b.build_case(b.op(activation, y)))
    assert list_standard_ops(result) == ([] if fuses else ["Conv", activation])
    assert ("onnxruntime's own is faster" in join_reasons(result)) != fuses


@pytest.mark.parametrize("opset", [9, 17])
def test_region_adds_no_transpose_for_unfusable_conv(opset):
    b = Builder(opset)
    x = b.op("Transpose", b.input(1, 8, 8, 32), perm=[0, 3, 1, 2])
    if opset == 9:
        x = b.op("Pad", x, pads=[0, 0, 1, 1] * 2, mode="reflect")
        y = b.conv(b.op("Slice", x, starts=[1], ends=[5], axes=[2]), 32, 32)
    else:
        y = b.op("Conv", b.op("Relu", x), b.input(32, 32, 3, 3))
    case = b.build_case(y)
    assert rewrite_and_verify(case).model is case.model


@pytest.mark.parametrize("shape", [(1, 32, 9, 12), (9, 12)])
def test_region_transposes_constant_once(shape):
    b = Builder(17)
    y = b.op("Add", b.conv(b.input(1, 32, 9, 12), 32, 32, group=2), b.param(*shape))
    result = rewrite_and_verify(b.build_case(y))
    assert (count_transposes(result), list_standard_ops(result)) == (1, [])


def test_pool_fuses_window_larger_than_input():
    b = Builder(17)
    y = b.op("MaxPool", b.conv(b.input(1, 32, 2, 8), 32, 32), kernel_shape=[3, 3], strides=[2, 2])
    result = rewrite_and_verify(b.build_case(b.op("Expand", 1.0, b.op("Shape", y)), y))
    assert "Pool" in list_fused_ops(result)
