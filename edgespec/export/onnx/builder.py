"""Builds an ONNX graph whose weights stay in a model's weight file."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from edgespec.bundle.graph_names import CHAINS, DENSE, HALVES, PLAIN, SCATTER
from edgespec.bundle.manifest import BITS, BLOCK, Adapters, StoredModel

CONTRIB = "com.microsoft"
_OPSET, _DIRECTML_OPSET = 21, 17  # it has no later ScatterND
_IR_VERSION = 10
_FLOAT_TYPES = {"f16": ir.DataType.FLOAT16, "f32": ir.DataType.FLOAT}
_CODE_TYPES = {4: ir.DataType.UINT4, 8: ir.DataType.UINT8}

Dimensions = Sequence[int | str]


class GraphBuilder:
    def __init__(
        self, stores: Sequence[StoredModel | Adapters], name: str, sizes: Mapping[str, int]
    ) -> None:
        """`name` is the kind of graph. `sizes` fixes named dimensions."""
        self.float = ir.DataType.FLOAT16 if name in HALVES else ir.DataType.FLOAT
        self.is_dense = name == DENSE
        # Without them, some releases of the CUDA provider take a table's zero to be code 0.
        self._states_zero_points = name in (*CHAINS, PLAIN)
        self._tensors = {name: t for store in stores for name, t in store.tensors.items()}
        self._files = {name: store.weights for store in stores for name in store.tensors}
        self._sizes = sizes
        self._is_for_directml = name == SCATTER
        opsets = {"": _DIRECTML_OPSET if self._is_for_directml else _OPSET, CONTRIB: 1}
        self._graph = ir.Graph([], [], nodes=[], opset_imports=opsets, name=name)
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}
        self._node_count = self._constant_count = 0

    def serialize(self) -> bytes:
        model = ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="edgespec")
        return bytes(ir.to_proto(model).SerializeToString())

    def input(self, name: str, dtype: ir.DataType, shape: Dimensions | None) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=self._shape(shape))
        self._graph.inputs.append(value)
        return value

    def output(
        self, value: ir.Value, name: str, shape: Dimensions | None, dtype: ir.DataType | None = None
    ) -> None:
        value.name, value.shape = name, self._shape(shape)
        value.type = ir.TensorType(dtype or self.float)
        self._graph.outputs.append(value)

    def remove(self, node: ir.Node) -> None:
        self._graph.remove(node, safe=True)

    def op(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.op_with_outputs(1, operator, *inputs, **attributes)[0]

    def op_with_outputs(
        self, count: int, operator: str, *inputs: ir.Value | None, **attributes: Any
    ) -> Sequence[ir.Value]:
        """`operator` is `Name`, or `domain.Name`."""
        domain, _, operator = operator.rpartition(".")
        self._node_count += 1
        name = f"{operator}_{self._node_count}"
        outputs = [ir.Value(name=f"{name}.{index}") for index in range(count)]
        node = ir.node(operator, inputs, attributes, domain=domain, outputs=outputs, name=name)
        self._graph.append(node)
        return outputs

    def either(
        self,
        condition: ir.Value,
        then: Callable[[], Sequence[ir.Value]],
        otherwise: Sequence[ir.Value],
    ) -> Sequence[ir.Value]:
        """An If. The weights that `then` uses belong to its branch, and are read only there."""

        def branch(build: Callable[[], Sequence[ir.Value]]) -> ir.Graph:
            outer = self._graph, self._constants
            self._node_count += 1
            inner = ir.Graph([], [], nodes=[], name=f"branch_{self._node_count}")
            self._graph, self._constants = inner, {}
            for value, like in zip(build(), otherwise, strict=True):
                value.type = like.type or ir.TensorType(ir.DataType.FLOAT)
                inner.outputs.append(value)
            self._graph, self._constants = outer
            return inner

        branches = {
            "then_branch": branch(then),
            "else_branch": branch(lambda: [self.op("Identity", value) for value in otherwise]),
        }
        return self.op_with_outputs(len(otherwise), "If", condition, **branches)

    def floats(self, values: ArrayLike, dtype: ir.DataType | None = None) -> ir.Value:
        return self._constant(np.array(values, (dtype or self.float).numpy()))

    def integers(self, values: ArrayLike) -> ir.Value:
        return self._constant(np.array(values, np.int64))

    def reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", value, self.integers(shape))

    def scale(self, value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else self.op("Mul", value, self.floats(factor))

    def reduce(self, operator: str, value: ir.Value) -> ir.Value:
        """Along the last axis."""
        if self._is_for_directml:
            return self.op(operator, value, axes=[-1])
        return self.op(operator, value, self.integers([-1]))

    def gelu(self, value: ir.Value) -> ir.Value:
        if self._is_for_directml:
            return self.op(f"{CONTRIB}.FastGelu", value)
        return self.op("Gelu", value, approximate="tanh")

    def to_float(self, value: ir.Value) -> ir.Value:
        return self.op("Cast", value, to=int(self.float)) if value.dtype != self.float else value

    def has(self, name: str) -> bool:
        return name in self._tensors

    def stored(self, name: str) -> ir.Value:
        """An f16 or f32 tensor. The runtime folds casts and the like when it loads the graph."""
        tensor = self._tensors[name]
        dtype = _FLOAT_TYPES[tensor.precision]
        return self.to_float(self._external(name, dtype, tensor.shape, tensor.offset))

    def width(self, name: str) -> int:
        return self._tensors[name].shape[0]

    def can_join(self, names: Sequence[str]) -> bool:
        return len({self._tensors[name].precision for name in names}) == 1

    def product(self, x: ir.Value, names: Sequence[str], accuracy_level: int) -> ir.Value:
        """[1, rows, inputs] -> [1, rows, outputs], by these matrices, one after another.

        The node is named after them, by which the runtime tells what a provider took.
        """
        first = self._tensors[names[0]]
        if first.scales_offset is None or self.is_dense:
            matrix = self.joined([self._expanded(name) for name in names])
            y = self.op("MatMul", x, self.op("Transpose", matrix, perm=[1, 0]))
        else:
            inputs, bits = first.shape[1], BITS[first.precision]
            blocks = inputs // BLOCK, BLOCK * bits // 8
            y = self.op(
                f"{CONTRIB}.MatMulNBits",
                x,
                self.joined([self._codes(name, "", ir.DataType.UINT8, *blocks) for name in names]),
                self.joined([self._scales(name) for name in names]),
                # DirectML does not document which code stands for zero without them.
                *([self.joined([*map(self._zero_points, names)])] if self._is_for_directml else []),
                K=inputs,
                N=sum(map(self.width, names)),
                bits=bits,
                block_size=BLOCK,
                accuracy_level=accuracy_level,
            )
        if node := y.producer():
            node.name = f"{node.name}({','.join(names)})"
        return y

    def joined(self, parts: Sequence[ir.Value]) -> ir.Value:
        return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def lookup(self, name: str, ids: ir.Value) -> ir.Value:
        """[rows] -> those rows of the named matrix, in float32."""
        tensor = self._tensors[name]
        if tensor.scales_offset is None:
            return self.to_float(self.op("Gather", self.stored(name), ids))
        bits = BITS[tensor.precision]
        found = self.op(
            f"{CONTRIB}.GatherBlockQuantized",
            self._codes(name, ".rows", ir.DataType.UINT8, tensor.shape[1] * bits // 8),
            ids,
            self._scales(name),
            self._zero_points(name) if self._states_zero_points else None,
            bits=bits,
            block_size=BLOCK,
            gather_axis=0,
            quantize_axis=1,
        )
        # Level 0 times a negative scale is -0.0, of which QNN's norm makes nonsense. This clears
        # the sign and changes no other value. Adding a true zero would be optimised away.
        return self.op(
            "Add", found, self.floats(max(1e-30, np.finfo(self.float.numpy()).smallest_subnormal))
        )

    def _shape(self, shape: Dimensions | None) -> ir.Shape | None:
        return None if shape is None else ir.Shape([self._sizes.get(str(n), n) for n in shape])

    def _codes(self, name: str, view: str, dtype: ir.DataType, *row: int) -> ir.Value:
        """Each `view` has the same bytes in another shape, as a tied head needs."""
        return self._external(
            name + view, dtype, (self.width(name), *row), self._tensors[name].offset
        )

    def _scales(self, name: str) -> ir.Value:
        tensor = self._tensors[name]
        assert tensor.scales_offset is not None
        shape = (tensor.shape[0], tensor.shape[1] // BLOCK)
        scales = self._external(f"{name}.scales", ir.DataType.FLOAT16, shape, tensor.scales_offset)
        return self.to_float(scales)

    def _zero_points(self, name: str) -> ir.Value:
        tensor = self._tensors[name]
        (rows, columns), bits = tensor.shape, BITS[tensor.precision]
        packed = ir.tensor(np.array([0x88 if bits == 4 else 0x80], np.uint8))
        shape = self.integers([rows, math.ceil(columns // BLOCK * bits / 8)])
        return self.op("ConstantOfShape", shape, value=packed)

    def _expanded(self, name: str) -> ir.Value:
        tensor = self._tensors[name]
        if tensor.scales_offset is None:
            return self.stored(name)
        (rows, columns), bits = tensor.shape, BITS[tensor.precision]
        codes = self._codes(name, ".levels", _CODE_TYPES[bits], columns // BLOCK, BLOCK)
        levels = self.op("Sub", self.to_float(codes), self.floats(2 ** (bits - 1)))
        scales = self.reshape(self._scales(name), rows, -1, 1)
        return self.reshape(self.op("Mul", levels, scales), rows, columns)

    def _external(
        self, name: str, dtype: ir.DataType, shape: tuple[int, ...], offset: int
    ) -> ir.Value:
        if name in self._graph.initializers:
            return self._graph.initializers[name]
        length = int(math.prod(shape) * dtype.itemsize)
        return self._initializer(
            ir.ExternalTensor(
                self._files[re.sub(r"\.(rows|levels|scales)$", "", name)],
                offset,
                length,
                dtype,
                shape=ir.Shape(shape),
                name=name,
            )
        )

    def _constant(self, array: np.ndarray[Any, Any]) -> ir.Value:
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            self._constant_count += 1
            tensor = ir.tensor(array, name=f"constant_{self._constant_count}")
            self._constants[key] = self._initializer(tensor)
        return self._constants[key]

    def _initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(
            name=tensor.name,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self._graph.register_initializer(value)
        return value
