"""A Ray Serve application whose replicas share one directory from `onnxopt build`.

    serve run ray_serve_app:build_app model=/shared/model.onnx build=/shared/dist

A request is a JSON object with a nested list for each model input. No node needs onnxopt.
"""

from pathlib import Path

import onnxruntime
from ray import serve
from starlette.requests import Request

CPUS_PER_REPLICA = 1


@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": CPUS_PER_REPLICA})
class OnnxModel:
    def __init__(self, model_path: Path, build_directory: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CPUS_PER_REPLICA  # by default, each would use every core
        options.register_custom_ops_library(str(build_directory / "libonnxopt.so"))
        self.session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])

    async def __call__(self, request: Request) -> dict[str, object]:
        names = [output.name for output in self.session.get_outputs()]
        arrays = self.session.run(names, await request.json())
        return {
            "replica": serve.get_replica_context().replica_id.unique_id,
            "outputs": {name: array.tolist() for name, array in zip(names, arrays, strict=True)},
        }


def build_app(arguments: dict[str, str]) -> serve.Application:
    return OnnxModel.bind(Path(arguments["model"]), Path(arguments["build"]))
