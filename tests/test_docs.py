"""Runs the docs' examples on a small model, and follows their links."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxopt
from tests.support.builder import Builder
from tests.support.decoders import make_decoder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PROGRAMS = {name: [sys.executable, "-m", name] for name in ("onnxopt", "pytest")}
PRELUDE = "import numpy, onnxopt\nids = numpy.load('samples.npz')['input_ids']\n"


def list_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def list_commands(page):
    lines = "".join(list_code_blocks(page, "sh")).splitlines()
    lines += re.findall(r"- run: (.*)", "".join(list_code_blocks(page, "yaml")))
    project_lines = [
        line for line in lines if line.startswith(tuple(PROGRAMS)) and "pytest tests/c" not in line
    ]
    return [
        shlex.split(line, comments=True) for line in project_lines if "--install-cuda" not in line
    ]


def run_command(arguments, directory):
    arguments = [part for argument in arguments for part in PROGRAMS.get(argument, [argument])]
    return subprocess.run(arguments, cwd=directory, capture_output=True, text=True)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory, b = tmp_path_factory.mktemp("project"), Builder(17)
    ids = np.random.default_rng(0).integers(0, 100, (4, 8))
    embedded = b.op("Gather", b.param(100, 32), b.input_with_values(["batch", "length"], ids))
    model = b.build_case(
        b.linear(b.op("LayerNormalization", embedded, *b.norm_params(32)), 32, 32)
    ).model
    model.graph.input[0].name = model.graph.node[0].input[1] = "input_ids"
    for original, optimized in ("in", "out"), ("model", "optimized"):
        onnx.save(model, directory / f"{original}.onnx")
        onnxopt.optimize(model, directory / f"{optimized}.onnx", device="cpu", measure=False)
    (directory / "exported").mkdir()
    for name in "decoder", "fast_decoder", "exported/model":
        onnx.save(make_decoder(), directory / f"{name}.onnx")
    np.savez(directory / "samples.npz", input_ids=ids)
    (directory / "tests").mkdir()
    (directory / "tests/test_model.py").write_text(
        list_code_blocks(ROOT / "docs/guide/ci.md", "python")[0]
    )
    return directory


@pytest.fixture
def directory(project, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXOPT_TUNING_DIR", str(tmp_path / "records"))
    return shutil.copytree(project, tmp_path / "project")


@pytest.mark.parametrize("page", list(filter(list_commands, PAGES)), ids=lambda page: page.name)
def test_shell_examples_run(page, directory):
    for arguments in list_commands(page):
        process = run_command(arguments + ["--seconds", "0.05"] * ("bench" in arguments), directory)
        may_be_slower = "--baseline" in arguments  # which no test may depend on
        assert process.returncode in (0, int(may_be_slower)), (
            arguments,
            process.stdout,
            process.stderr,
        )
        assert process.stdout


@pytest.mark.parametrize(
    "page", [p for p in PAGES if list_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_examples_run(page, directory):
    program = PRELUDE + "".join(list_code_blocks(page, "python"))
    emulate = ["onnxopt", "emulate", "--"] * ("cuda" in program.lower())
    process = run_command([*emulate, sys.executable, "-c", program], directory)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_path = page.parent / target if target else page
        assert linked_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_path.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{target}#{anchor}"
