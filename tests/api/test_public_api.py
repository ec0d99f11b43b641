import dataclasses
import inspect
import re
import subprocess
import sys
import typing

import pytest

import onnxopt

EXPORTS = [getattr(module, name) for module in (onnxopt, onnxopt.bench) for name in module.__all__]
FUNCTIONS = [
    *filter(inspect.isfunction, EXPORTS),
    onnxopt.testing.assert_equivalent,
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_docstring_describes_every_parameter(function):
    arguments = re.search(r"(?s)Args:\n(.*)Returns:\n.*Raises:\n", inspect.getdoc(function))[1]
    documented = re.findall(r"(?m)^    \**(\w+): ", arguments)
    assert documented == list(inspect.signature(function).parameters)


def list_dataclass_types(annotation):
    nested = [item for each in typing.get_args(annotation) for item in list_dataclass_types(each)]
    return [annotation] if dataclasses.is_dataclass(annotation) else nested


def test_results_expose_only_exported_types():
    exposed = {
        field_type
        for result_type in filter(dataclasses.is_dataclass, EXPORTS)
        for field in dataclasses.fields(result_type)
        if not field.name.startswith("_")
        for field_type in list_dataclass_types(field.type)
    }
    assert onnxopt.Difference in exposed and exposed <= set(EXPORTS)


def test_bench_is_reachable_after_importing_only_the_package():
    subprocess.run([sys.executable, "-c", "import onnxopt; onnxopt.bench.bench"], check=True)
