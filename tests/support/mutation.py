"""Random graphs around a pattern: a case's model, changed in ways that rules must notice."""

import random
from collections import defaultdict

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxopt.rewrites.ir import protos
from tests.support.builder import Case
from tests.support.running import open_session


class Mutation:
    """Each public method makes one change. It raises IndexError if the graph has no site for it."""

    def __init__(self, case, rng):
        self.model, self.rng = protos.copy(case.model), rng
        self.feeds = [dict(feed) for feed in case.feeds]
        self.graph = self.model.graph
        self.names = set().union(*map(protos.get_value_names, protos.iter_graphs(self.model)))
        self.values = self._trace()

    def _trace(self):
        """Each float value's array on every feed."""
        model = protos.copy(self.model)
        names = [name for node in self.graph.node for name in node.output if name]
        del model.graph.output[:]
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        session = open_session(model, optimizations=False)
        runs = zip(*(session.run(None, feed) for feed in self.feeds), strict=True)
        return {
            name: arrays
            for name, arrays in zip(names, runs, strict=True)
            if isinstance(arrays[0], np.ndarray) and arrays[0].dtype.kind == "f"
        }

    def _make_name(self):
        return protos.make_unique_name("mutant", self.names)

    def _add_constant(self, values, like):
        array = np.asarray(values, self.values[like][0].dtype)
        self.graph.initializer.append(numpy_helper.from_array(array, self._make_name()))
        return self.graph.initializer[-1].name

    def _pick_edge(self):
        edges = [
            (index, slot)
            for index, node in enumerate(self.graph.node)
            for slot, name in enumerate(node.input)
            if name in self.values and self.values[name][0].size > 4
        ]
        index, slot = self.rng.choice(edges)
        return index, slot, self.graph.node[index].input[slot]

    def _pick_same_shape(self, name, before):
        shapes = [(array.shape, array.dtype) for array in self.values[name]]
        earlier = (out for node in self.graph.node[:before] for out in node.output)
        return self.rng.choice(
            [n for n in earlier if [(a.shape, a.dtype) for a in self.values.get(n, ())] == shapes]
        )

    def _insert(self, index, slot, op_type, *inputs, **attrs):
        node = helper.make_node(op_type, inputs, [self._make_name()], **attrs)
        self.graph.node[index].input[slot] = node.output[0]
        self.graph.node.insert(index, node)
        return node.output[0]

    def expose(self):
        name = self.rng.choice(sorted(self.values.keys() - {v.name for v in self.graph.output}))
        array = self.values[name][0]
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.graph.output.append(
            helper.make_tensor_value_info(name, element_type, [None] * array.ndim)
        )

    def activate(self):
        index, slot, name = self._pick_edge()
        op_type = self.rng.choice(["Identity", "Neg", "Relu", "Sigmoid", "Softsign", "Tanh"])
        self._insert(index, slot, op_type, name)

    def combine_with_constant(self):
        index, slot, name = self._pick_edge()
        sizes = zip(*(array.shape for array in self.values[name]), strict=True)
        shape = [s[0] if len(set(s)) == 1 and self.rng.random() < 0.4 else 1 for s in sizes]
        values = np.random.default_rng(self.rng.getrandbits(32)).uniform(0.5, 1.5, shape)
        values = values.reshape(shape[self.rng.randint(0, 4) :] if values.size == 1 else shape)
        op_type = self.rng.choice(["Add", "Sub", "Mul", "Div", "Max"])
        operands = [name, self._add_constant(values, name)]
        self._insert(
            index, slot, op_type, *operands[:: 1 if op_type == "Div" else self.rng.choice([1, -1])]
        )

    def combine_with_earlier(self):
        index, slot, name = self._pick_edge()
        self._insert(
            index, slot, self.rng.choice(["Add", "Sub"]), name, self._pick_same_shape(name, index)
        )

    def rewire(self):
        index, slot, name = self._pick_edge()
        self.graph.node[index].input[slot] = self._pick_same_shape(name, index)

    def transpose(self):
        """Swaps two axes, and swaps them back unless their sizes hide it."""
        index, slot, name = self._pick_edge()
        order = list(range(self.values[name][0].ndim))
        a, b = self.rng.choice(order), self.rng.choice(order)
        order[a], order[b] = b, a
        transposed = self._insert(index, slot, "Transpose", name, perm=order)
        if any(array.shape[a] != array.shape[b] for array in self.values[name]):
            self._insert(index + 1, slot, "Transpose", transposed, perm=order)

    def swap_operands(self):
        binary = ("Add", "Sub", "Mul", "Max", "MatMul", "Concat")
        node = self.rng.choice([node for node in self.graph.node if node.op_type in binary])
        node.input.reverse()

    def change_number(self):
        numbers = [t for t in self.graph.initializer if not t.dims and t.data_type in (1, 10)]
        tensor = self.rng.choice(numbers)
        values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(
            numpy_helper.from_array(np.asarray(values * 0.75, values.dtype), tensor.name)
        )

    def change_attribute(self):
        items = [a for node in self.graph.node for a in node.attribute if a.HasField("i") or a.ints]
        item = self.rng.choice(items)
        if item.ints:
            item.ints[self.rng.randrange(len(item.ints))] += self.rng.choice([-1, 1])
        else:
            item.i += self.rng.choice([-1, 1])

    def tie_weights(self):
        groups = defaultdict(list)
        for tensor in self.graph.initializer:
            groups[tensor.data_type, *tensor.dims].append(tensor.name)
        group = self.rng.choice([g for key, g in groups.items() if len(g) > 1 and key[0] != 7])
        kept, dropped = self.rng.sample(group, 2)
        for node in self.graph.node:
            node.input[:] = [kept if name == dropped else name for name in node.input]

    def free_weight(self):
        inputs = {value.name for value in self.graph.input}
        tensor = self.rng.choice([t for t in self.graph.initializer if t.name not in inputs])
        self.graph.input.append(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
        self.feeds[-1][tensor.name] = np.flip(numpy_helper.to_array(tensor)).copy()

    def move_tail_under_if(self):
        start = self.rng.randrange(len(self.graph.node))
        tail = [protos.copy(node) for node in self.graph.node[start:]]
        produced = {name for node in tail for name in node.output}
        outputs = [value for value in self.graph.output if value.name in produced]
        if not outputs or any(body for node in tail for body in protos.iter_direct_subgraphs(node)):
            raise IndexError
        inner = {name: self._make_name() for name in sorted(produced - {""})}
        for node in tail:
            for names in node.input, node.output:
                names[:] = [inner.get(name, name) for name in names]
        results = [helper.make_value_info(inner[value.name], value.type) for value in outputs]
        body, flag = helper.make_graph(tail, "tail", [], results), self._make_name()
        del self.graph.node[start:]
        names = [value.name for value in outputs]
        self.graph.node.append(
            helper.make_node("If", [flag], names, then_branch=body, else_branch=body)
        )
        self.graph.input.append(helper.make_tensor_value_info(flag, 9, []))
        for index, feed in enumerate(self.feeds):
            feed[flag] = np.array(index % 2 == 0)


CHANGES = [name for name in vars(Mutation) if not name.startswith("_")]


def mutate_case(case, seed, changes=3):
    """The case after some changes that leave it valid and finite, and their names."""
    rng, applied = random.Random(seed), []
    for _ in range(4 * changes):
        mutation, change = Mutation(case, rng), rng.choice(CHANGES)
        try:
            getattr(mutation, change)()
        except IndexError:
            continue
        if _is_valid(mutant := Case(mutation.model, mutation.feeds)):
            case, applied = mutant, [*applied, change]
        if len(applied) == changes:
            break
    return case, applied


def _is_valid(case):
    try:
        onnx.checker.check_model(case.model, full_check=True)
        session = open_session(case.model, optimizations=False)
        outputs = [output for feed in case.feeds for output in session.run(None, feed)]
    except Exception:  # neither library has a common base class for its errors
        return False
    return all(np.isfinite(output).all() for output in outputs)
