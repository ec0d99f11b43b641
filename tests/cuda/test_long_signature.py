from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.kernel_cache import MAX_FILE_NAME_LENGTH, make_plan
from onnxopt.custom_ops.schema import Padding, WindowAxis
from tests.cuda import jobs
from tests.support.conv import ConvCase, make_conv_spec
from tests.support.linear import compute_relative_error
from tests.support.op_cases import CHANNELS_FIRST


def test_plan_lookup_handles_signature_longer_than_file_name(gpu_for):
    window = (WindowAxis(1, 1, 10000),) * 2
    epilogue = ",".join(["mul.column.bf16"] * 8)
    case = ConvCase(
        make_conv_spec(
            8, 8, window, epilogue, padding=Padding.SAME_UPPER, input_layout=CHANNELS_FIRST
        )
    )
    assert len(case.spec.signature) > MAX_FILE_NAME_LENGTH
    gpu, feed = gpu_for("sm_80"), case.make_feed(1, 2, 2)
    path = gpu.install(make_plan(case.spec, get_gpu_spec(gpu.arch)))
    assert max(map(len, path.parts)) < 255 and path.is_relative_to(gpu.cache_directory)
    [actual] = gpu.call(jobs.run_each, case.make_model(), [feed])
    assert compute_relative_error(actual, case.compute_expected(feed)) < 1e-2
