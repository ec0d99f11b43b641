import pytest
from onnx import parser

from onnxopt.rewrites.conversion import ImportedModel
from onnxopt.rewrites.ir.pattern import Scalar, Var, op

X, Y = Var("x"), Var("y")


def match_output(pattern, nodes):
    imported = ImportedModel(
        parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17]>
            g (float[2] a, float[2] b) => (float[] output)
            <float two = {{2}}, float[1, 1] rank_two = {{2}}, float[2] pair = {{2, 3}}>
            {{ {nodes} }}""")
    )
    return pattern.match(imported.graph, imported.get_tensor("output"))


def get_names(match):
    return {name: tensor.name for name, tensor in match.tensors.items()}


@pytest.mark.parametrize("operands", ["negated, b", "b, negated"])
def test_op_matches_commutative_operands_in_either_order(operands):
    match = match_output(op("Add", op("Neg", X), Y), f"negated = Neg(a) output = Add({operands})")
    assert get_names(match) == {"x": "a", "y": "b"}
    assert [node.op for node in match.nodes] == ["Add", "Neg"]


def test_op_keeps_operand_order_of_other_ops():
    pattern = op("Sub", op("Neg", X), Y)
    assert match_output(pattern, "negated = Neg(a) output = Sub(negated, b)")
    assert not match_output(pattern, "negated = Neg(a) output = Sub(b, negated)")


def test_var_binds_one_tensor_per_name():
    assert match_output(op("Mul", X, X), "output = Mul(a, a)")
    assert not match_output(op("Mul", X, X), "output = Mul(a, b)")


def test_match_backtracks_when_later_operand_conflicts():
    match = match_output(op("Sub", op("Add", X, Y), X), "sum = Add(a, b) output = Sub(sum, b)")
    assert get_names(match) == {"x": "b", "y": "a"}


def test_match_lists_shared_node_once():
    negated = Var("negated", op("Neg", X))
    match = match_output(op("Mul", negated, negated), "n = Neg(a) output = Mul(n, n)")
    assert [node.op for node in match.nodes] == ["Mul", "Neg"]


def test_scalar_requires_or_binds_value():
    assert match_output(op("Pow", X, 2), "output = Pow(a, two)")
    assert not match_output(op("Pow", X, 3), "output = Pow(a, two)")
    match = match_output(op("Pow", X, Scalar("exponent")), "output = Pow(a, two)")
    assert match.scalars == {"exponent": 2}


@pytest.mark.parametrize("operand", ["b", "pair", "rank_two"])
def test_scalar_rejects_runtime_values_vectors_and_higher_ranks(operand):
    assert not match_output(op("Pow", X, Scalar("exponent")), f"output = Pow(a, {operand})")


def test_alternatives_discard_bindings_of_failed_branch():
    pattern = op("Sub", Y, op("Neg", Y)) | op("Sub", X, op("Neg", Y))
    match = match_output(pattern, "negated = Neg(b) output = Sub(a, negated)")
    assert get_names(match) == {"x": "a", "y": "b"}
