"""The Linear variants to which the tuning tests limit the candidates."""

import os
from unittest import mock

from onnxopt.custom_ops.cuda.planning.gemm_variants import VARIANTS
from onnxopt.custom_ops.cuda.planning.planners import linear
from onnxopt.custom_ops.support import tuning_records as records

DEFAULT, FASTER, WRONG = "mma_64x64", "mma_16x32_split4", "mma_32x32_split4"


def call_with_few_variants(directory, job, *arguments):
    """Limits Linear to three candidates, which compile faster than all of them."""
    candidates = [VARIANTS[name] for name in (DEFAULT, FASTER, WRONG)]
    with (
        mock.patch.object(linear, "list_candidates", lambda spec, gpu_spec: candidates),
        mock.patch.dict(os.environ, {records.DIRECTORY_VARIABLE: str(directory)}),
    ):
        return job(*arguments)
