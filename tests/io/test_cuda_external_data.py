"""A model for CUDA stores large weights as external data, whose pages the library can release."""

import pytest

import onnxopt
from onnxopt.api import optimize as optimize_api
from onnxopt.io import models
from tests.support.models import assert_matches_mlp, make_mlp_case
from tests.support.op_cases import OP_CASES

WEIGHT_BYTES = 2 * 64 * 96 * 4  # of `make_mlp_case`


@pytest.mark.parametrize(
    ("name", "expected"),
    [("linear", True), ("fp8", True), ("conv", True), ("lstm", True), ("norm", False)],
)
def test_external_data_threshold_counts_only_host_weights(monkeypatch, name, expected):
    monkeypatch.setattr(models, "MAX_INLINE_CUDA_WEIGHT_BYTES", 0)
    assert models.needs_external_data_on_cuda(OP_CASES[name].make_model()) == expected


@pytest.mark.parametrize(
    ("arch", "max_inline_bytes", "data_file_count"),
    [("sm_90", WEIGHT_BYTES - 1, 1), ("sm_90", WEIGHT_BYTES, 0), (None, 0, 0)],
)
def test_optimize_writes_external_data_for_cuda_above_the_limit(
    tmp_path, monkeypatch, arch, max_inline_bytes, data_file_count
):
    monkeypatch.setattr(models, "MAX_INLINE_CUDA_WEIGHT_BYTES", max_inline_bytes)
    monkeypatch.setattr(optimize_api, "compile_kernels", lambda *arguments: None)
    path = tmp_path / "out.onnx"
    onnxopt.optimize(make_mlp_case().model, path, device="cpu", measure=False, arch=arch, threads=1)
    assert len(models.list_data_files(path)) == data_file_count
    assert_matches_mlp(path)
