"""The child process that calls PyCUDA. It reads its job, as JSON, from standard input.

Importing PyCUDA loads libcuda. Where that has to be a stub, it must stay out of the user's
process. This file runs as a script and imports nothing of onnxopt, so that it starts quickly.
"""

import ctypes
import json
import sys
import warnings
from pathlib import Path

PYCUDA_UNUSABLE = 3  # an exit status


def main() -> int:
    job = json.load(sys.stdin)
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        ctypes.CDLL(job["stub"])  # its soname now answers PyCUDA's request for the driver
    try:
        import pycuda.compiler
        import pycuda.driver
    except ImportError as error:
        print(error)
        return PYCUDA_UNUSABLE

    if "arguments" not in job:
        print(pycuda.VERSION_TEXT)
        return 0
    try:
        # PyCUDA passes on the compiler's output as a warning.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            fatbin = pycuda.compiler.compile(**job["arguments"])
    except pycuda.driver.CompileError as error:
        print(error.stdout, error.stderr, sep="")
        return 1
    Path(job["output"]).write_bytes(fatbin)
    for warning in caught:
        if warning.category is UserWarning:
            print(warning.message)
    return 0


if __name__ == "__main__":
    sys.exit(main())
