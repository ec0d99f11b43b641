"""Seeded mutations of nodes and their inputs. It runs in a child process, which must not crash."""

import copy
import random
import re
from collections import Counter

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from onnxopt.custom_ops import schema
from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.custom_ops.region_nodes import is_region, list_inner_nodes
from onnxopt.custom_ops.support.errors import OnnxoptError

INTEGERS = [-(2**63), -1, 0, 1, 2, 3, 8, 16, 17, 257, 2**30, 2**31, 2**32 + 1, 2**63 - 1]
FLOATS = [0.0, -1.0, 1e38, 1e-45, np.inf, np.nan]
STRINGS = [
    "",
    ",",
    ".",
    "..",
    "../x",
    "/",
    "\0",
    "é",
    "%n{}",
    "-1",
    "0",
    "1",
    "2",
    "9",
    "300",
    "9" * 30,
]
DTYPES = [np.float16, np.float32, np.float64, np.int8, np.int32, np.int64, np.bool_]
KERNEL_FAULT = re.compile(r"kernel onnxopt\w+: ")  # as the emulator reports one
ENUMS = [
    list(map(str, enum)) for enum in vars(schema).values() if isinstance(enum, type(schema.Format))
]


def mutate_token(rng, token):
    """Mostly another member of the same enum, which passes the parser."""
    enum_members = [name for names in ENUMS if token in names for name in names]
    return rng.choice(enum_members if enum_members and rng.random() < 0.8 else STRINGS)


def mutate_attribute(rng, model, node, feed):
    attribute = rng.choice(node.attribute)
    if rng.random() < 0.05:
        node.attribute.remove(attribute)
    elif rng.random() < 0.05:
        attribute.CopyFrom(
            helper.make_attribute(attribute.name, rng.choice([1, 1.0, "1", [1], [1.0]]))
        )
    elif attribute.type == AttributeProto.INT:
        nearby_values = [
            attribute.i - 1,
            attribute.i % 2**62 + 1,
            attribute.i // 2,
            attribute.i % 2**61 * 2,
        ]
        attribute.i = max(rng.choice(rng.choice([INTEGERS, nearby_values])), INTEGERS[0])
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = rng.choice(FLOATS)
    elif attribute.type == AttributeProto.STRING:
        tokens = re.split("([.,])", attribute.s.decode())
        index = rng.randrange(0, len(tokens), 2)
        tokens[index] = mutate_token(rng, tokens[index])
        attribute.s = ",".join(["".join(tokens)] * rng.choice([1] * 8 + [2, 9])).encode()


def mutate_body(rng, model, node, feed):
    """Changes one token of a region's body, or one of its lines."""
    attribute = rng.choice([item for item in node.attribute if item.s] * 2 or node.attribute)
    if rng.random() < 0.15:
        lines = attribute.s.split(b"\n")
        lines[rng.randrange(len(lines))] = rng.choice([b"", *lines])
        attribute.s = b"\n".join(lines)
        return
    tokens = re.split("([ .,:=\n])", attribute.s.decode())
    numbers = [index for index, token in enumerate(tokens) if token.isdigit()]
    if numbers and rng.random() < 0.6:  # mostly another value or size, which passes the parser
        tokens[rng.choice(numbers)] = rng.choice(
            [*(tokens[i] for i in numbers), *map(str, INTEGERS)]
        )
    else:
        index = rng.randrange(0, len(tokens), 2)
        tokens[index] = rng.choice([mutate_token(rng, tokens[index]), *rng.sample(tokens, 1)])
    attribute.s = "".join(tokens).encode()


def mutate_edges(rng, model, node, feed):
    names = rng.choice([node.input, node.input, node.output])
    index, mutation = rng.randrange(len(names)), rng.randrange(3)
    if mutation == 0 and len(names) > 1:
        del names[index]
    elif names is node.output:
        names.insert(index + mutation % 2, rng.choice(["", "extra"]))
    elif mutation == 1:
        names.insert(index, rng.choice(names))
    else:
        names[index] = rng.choice(["", *names])
    remaining_outputs = [value for value in model.graph.output if value.name in node.output]
    if remaining_outputs:
        del model.graph.output[:]
        model.graph.output.extend(remaining_outputs)


def mutate_array(rng, array):
    shape, mutation = list(array.shape), rng.randrange(6)
    if mutation == 0:
        extremes = FLOATS if array.dtype.kind == "f" else INTEGERS
        return np.full(shape, rng.choice(extremes)).astype(array.dtype)
    index = rng.randrange(len(shape) or 1)
    if mutation == 1 or not shape:
        shape.insert(index, rng.choice([0, 1, 2]))
    elif mutation == 2:
        del shape[index]
    else:
        shape[index] = rng.choice(
            [0, 1, max(shape[index] - 1, 0), shape[index] + 1, 2 * shape[index]]
        )
    return np.resize(array, shape)


def mutate_constant(rng, model, node, feed):
    if not model.graph.initializer:
        return
    tensor = rng.choice(model.graph.initializer)
    array = numpy_helper.to_array(tensor)
    if rng.random() < 0.2:  # it becomes an input
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, None))
        feed[tensor.name] = array
        model.graph.initializer.remove(tensor)
    else:
        array = array.astype(rng.choice(DTYPES)) if rng.random() < 0.2 else mutate_array(rng, array)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def mutate_input_type(rng, model, node, feed):
    value, dtype = rng.choice(model.graph.input), np.dtype(rng.choice(DTYPES))
    value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(dtype)
    feed[value.name] = feed[value.name].astype(dtype)


def mutate_feed(rng, feed):
    if rng.random() < 0.3:  # one size changes wherever it occurs, so the shapes may still agree
        old_size = rng.choice([size for array in feed.values() for size in array.shape] or [1])
        new_size = rng.choice([0, 1, old_size + 1, 17])
        return {
            n: np.resize(a, [new_size if s == old_size else s for s in a.shape])
            for n, a in feed.items()
        }
    name = rng.choice(list(feed))
    return feed | {name: mutate_array(rng, feed[name])}


MUTATORS = [mutate_attribute] * 5 + [
    mutate_edges,
    mutate_constant,
    mutate_constant,
    mutate_input_type,
]
REGION_MUTATORS = [*MUTATORS[-5:], *[mutate_body] * 8]


def try_call(function, *arguments):
    """onnxruntime's error is the expected outcome. Its exceptions share no more specific base."""
    try:
        return function(*arguments)
    except Exception as error:
        assert "onnxruntime" in type(error).__module__ or isinstance(error, RuntimeError), error
        assert not KERNEL_FAULT.search(str(error)), str(error)
        return None


def fuzz_model(name, valid_model, feeds, seeds, open_session, progress_path):
    """Counts the outcomes. `progress_path` records the seed that is being tried."""
    valid_session, outcomes = open_session(valid_model), Counter()
    for seed in seeds:
        progress_path.write_text(f"{name}, seed {seed}")
        rng, model = random.Random(f"{name} {seed}"), copy.deepcopy(valid_model)
        [node], feed = filter(is_fused, model.graph.node), dict(rng.choice(feeds))
        with np.errstate(all="ignore"):
            runs = [(valid_session, mutate_feed(rng, feed)) for _ in range(2)]
            for _ in range(rng.choice([1, 1, 2])):
                rng.choice(REGION_MUTATORS if is_region(node) else MUTATORS)(rng, model, node, feed)
            session = try_call(open_session, model)
            runs += [(session, feed)] * (1 + is_region(node)) if session else []
            runs += [(session, mutate_feed(rng, feed))] if session else []
        try:
            for inner in list_inner_nodes(node):
                read_spec(inner)
        except OnnxoptError:
            outcomes["rejected by Python"] += 1
        outcomes["opened" if session else "rejected"] += 1
        for session, inputs in runs:
            outcomes["ran" if try_call(session.run, None, inputs) else "failed"] += 1
    return outcomes
