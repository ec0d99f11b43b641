"""`--padded-outputs zero`: changes a model to give zeros at its outputs' padded positions.

Standard nodes do that, so the changed model is also the check's reference. The rule `mask-rows`
fuses them, and padded rows are then dead.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import onnx
from onnx import helper

from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.schema import DOMAIN, MaskRows, get_attributes
from onnxopt.custom_ops.support.errors import OnnxoptError

from .analysis.tokens import TokenValue, find_token_values
from .definitions.builder import FunctionBuilder
from .definitions.tokens import add_row_masking
from .fusions.gemm import pack_weights
from .fusions.small_ops import mask_rows
from .ir import protos
from .pipeline import rewrite_model
from .regions.conversion import RegionReport, form_and_report_regions

PaddedOutputs = Literal["keep", "zero"]

METADATA_KEY = "onnxopt.padded_outputs"  # its value is a JSON object of masks by output name

_ZERO_PRESERVING_OPS = ("Identity", "Cast", "Squeeze")
_HINT = "Leave out --padded-outputs zero."


@dataclass(frozen=True)
class TokenOutput:
    name: str
    source: str  # the value to mask: the output, or the one that it is split or squeezed from
    value: TokenValue


# Takes an output, the node that computes its source, and the names of the input and the result.
_NodeFactory = Callable[[TokenOutput, onnx.NodeProto, str, str], list[onnx.NodeProto]]


def require_padded_outputs(option: object) -> None:
    if option not in get_args(PaddedOutputs):
        raise OnnxoptError(f"padded_outputs={option!r} is invalid. Give 'keep' or 'zero'.")


def read_zeroed_outputs(model: onnx.ModelProto) -> dict[str, str]:
    """The mask of each output that the metadata records as zeroed."""
    text = protos.get_metadata(model, METADATA_KEY)
    try:
        record = {} if text is None else json.loads(text)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or not all(isinstance(mask, str) for mask in record.values()):
        raise OnnxoptError(
            f"The metadata {METADATA_KEY}={text!r} is malformed. Optimize the model again."
        )
    return record


def apply_padded_outputs(model: onnx.ModelProto, option: PaddedOutputs) -> onnx.ModelProto:
    """The model that the rules get. It has no regions."""
    require_padded_outputs(option)
    if option == "keep" or read_zeroed_outputs(model):
        return model
    if any(protos.iter_fused_nodes(model)):
        raise OnnxoptError(
            "--padded-outputs zero does not apply to a model that is optimized already.\n"
            "Use the original model, or `onnxopt unfuse` this one first."
        )
    return zero_padded_outputs(model)


def zero_padded_outputs(
    source: onnx.ModelProto, record: Mapping[str, str] | None = None
) -> onnx.ModelProto:
    """A copy that zeros the outputs in `record`, or else all that hold every token.

    A record comes from a file, so it cannot make the reference zero any other output.
    """
    fused = rewrite_model(source, [pack_weights.RULE.name]).model
    if not (values := find_token_values(fused.graph)):
        raise OnnxoptError(
            "Padded outputs cannot be zeroed: no fused self-attention has a [batch, length] "
            f"padding mask.\n`onnxopt explain` says what fuses. {_HINT}"
        )
    if protos.get_value_names(source.graph).isdisjoint(value.mask for value in values.values()):
        raise OnnxoptError(
            "Padded outputs cannot be zeroed: the attention's mask is inverted or of another "
            "type.\nExport with a bool, int32, int64 or float32 mask that is 0 at padded tokens, "
            "or leave out --padded-outputs zero."
        )
    outputs = _find_token_outputs(source.graph, values)
    if record:
        outputs = [output for output in outputs if record.get(output.name) == output.value.mask]
        if missing := sorted(record.keys() - {output.name for output in outputs}):
            raise OnnxoptError(
                f"The metadata {METADATA_KEY} says that {record[missing[0]]!r} masks the output "
                f"{missing[0]!r}, but the reference has no such output with every token.\n"
                "Give the model that the candidate was optimized from."
            )
    if not outputs:
        masks = ", ".join(sorted({repr(value.mask) for value in values.values()}))
        raise OnnxoptError(
            f"Padded outputs cannot be zeroed: none of {[o.name for o in source.graph.output]} is "
            f"known to hold the padded tokens of {masks}.\n"
            f"`onnxopt explain` says whether rows are packed. {_HINT}"
        )
    used_names, opset = protos.get_model_value_names(source), protos.get_standard_opset(source)
    model = _insert_masking(source, outputs, partial(_make_standard_nodes, opset, used_names))
    masks_by_output = read_zeroed_outputs(source) | {o.name: o.value.mask for o in outputs}
    protos.set_metadata(model, METADATA_KEY, json.dumps(masks_by_output, sort_keys=True))
    return model


def would_zeroing_pack_rows(
    original: onnx.ModelProto,
    fused: onnx.ModelProto,
    regions: Sequence[RegionReport],
    skip: Collection[str],
) -> bool:
    """Inserts the nodes that the rule would make, which is faster than a second rewrite."""
    if mask_rows.RULE.name in skip or not any(region.packing_blocker for region in regions):
        return False
    outputs = _find_token_outputs(original.graph, find_token_values(fused.graph))
    if not outputs or read_zeroed_outputs(original):
        return False
    _, new_regions = form_and_report_regions(
        _insert_masking(fused, outputs, _make_fused_nodes), skip
    )
    before, after = (sum(bool(r.packing_mask) for r in each) for each in (regions, new_regions))
    return after > before


def _find_token_outputs(
    graph: onnx.GraphProto, values: Mapping[str, TokenValue]
) -> list[TokenOutput]:
    """`values` describes the fused graph, whose names keep the meaning that they have here."""
    producers, names = _get_producers(graph), protos.get_value_names(graph)
    outputs, chains = [], {}
    for output in graph.output:
        name, chain = output.name, []
        while name not in values and (node := producers.get(name)) and protos.is_standard(node):
            splits_features = node.op_type == "Split" and _get_axis(node) in (2, -1)
            if node.op_type not in _ZERO_PRESERVING_OPS and not (
                splits_features and node.input[0] in values
            ):
                break
            chain.append(node)
            name = node.input[0]
        if name in values and name in producers and values[name].mask in names:
            outputs.append(TokenOutput(output.name, name, values[name]))
            chains[output.name] = chain
    # Any other consumer of a chain's values would see the zeros.
    chained = {name for chain in chains.values() for node in chain for name in node.output}
    consumed = protos.get_consumed_names(n for n in graph.node if chained.isdisjoint(n.output))
    shared_sources = {
        output.source
        for output in outputs
        if any(consumed.intersection(node.output) for node in chains[output.name])
    }
    return [o for o in outputs if o.name == o.source or o.source not in shared_sources]


def _get_axis(split: onnx.NodeProto) -> int:
    return next((item.i for item in split.attribute if item.name == "axis"), 0)


def _get_producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def _insert_masking(
    source: onnx.ModelProto, outputs: Sequence[TokenOutput], make_nodes: _NodeFactory
) -> onnx.ModelProto:
    """A copy in which only `outputs` see the masked values."""
    model, used_names = protos.copy(source), protos.get_model_value_names(source)
    graph, inserted = model.graph, {}
    producers = _get_producers(graph)
    for name, output in {output.source: output for output in outputs}.items():
        derived = [other.name for other in outputs if other.source == name != other.name]
        consumers = [_find_consumer(producers, name, other) for other in derived]
        if any(other.name == name for other in outputs):
            unmasked, masked = protos.make_unique_name(f"{name}_unmasked", used_names), name
            _rename_value(graph, name, unmasked)
        else:
            unmasked, masked = name, protos.make_unique_name(f"{name}_masked", used_names)
        for node in consumers:
            node.input[:] = [masked if each == unmasked else each for each in node.input]
        inserted[unmasked] = make_nodes(output, producers[name], unmasked, masked)
    nodes = []
    for node in graph.node:
        nodes += [protos.copy(node), *(new for n in node.output for new in inserted.get(n, ()))]
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def _find_consumer(
    producers: Mapping[str, onnx.NodeProto], source: str, output: str
) -> onnx.NodeProto:
    """The first node of the chain from `source` to `output`."""
    node = producers[output]
    while (name := node.input[read_spec(node).data_inputs[0] if is_fused(node) else 0]) != source:
        node = producers[name]
    return node


def _rename_value(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Everywhere but among the graph's own outputs."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for subgraph in protos.iter_direct_subgraphs(node):
            if old in protos.list_captured_names(subgraph):
                _rename_value(subgraph, old, new)
                for value in subgraph.output:
                    value.name = new if value.name == old else value.name


def _make_standard_nodes(
    opset: int,
    used_names: set[str],
    output: TokenOutput,
    producer: onnx.NodeProto,
    unmasked: str,
    masked: str,
) -> list[onnx.NodeProto]:
    builder = FunctionBuilder(output.value.element_type, opset)
    result = add_row_masking(builder, "input", "mask")
    names = {"input": unmasked, "mask": output.value.mask, result: masked}
    for node in builder.nodes:
        node.name = protos.make_unique_name(f"{masked}_{node.output[0]}", used_names)
        node.input[:] = [names[name] for name in node.input]
        node.output[0] = names.setdefault(node.output[0], node.name)
    return builder.nodes


def _make_fused_nodes(
    output: TokenOutput, producer: onnx.NodeProto, unmasked: str, masked: str
) -> list[onnx.NodeProto]:
    """This node never runs, so its feature count does not matter."""
    spec = MaskRows(output.value.element_type, 1, output.value.mask_type)
    inputs = [producer.input[spec.TYPE_INPUT], unmasked, output.value.mask]
    attributes = get_attributes(spec)
    return [helper.make_node("MaskRows", inputs, [masked], masked, None, DOMAIN, **attributes)]
