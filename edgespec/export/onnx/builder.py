"""Builds an ONNX graph whose weights stay in a model's weight file."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from edgespec.bundle.manifest import BITS, BLOCK, Adapters, StoredModel

CONTRIB = "com.microsoft"
_OPSETS = {"": 21, CONTRIB: 1}
_IR_VERSION = 10
_FLOAT_TYPES = {"f16": ir.DataType.FLOAT16, "f32": ir.DataType.FLOAT}

Dimensions = Sequence[int | str]


class GraphBuilder:
    def __init__(
        self, stores: Sequence[StoredModel | Adapters], name: str, sizes: Mapping[str, int]
    ) -> None:
        """`sizes` fixes named dimensions."""
        self._tensors = {name: t for store in stores for name, t in store.tensors.items()}
        self._files = {name: store.weights for store in stores for name in store.tensors}
        self._sizes = sizes
        self._graph = ir.Graph([], [], nodes=[], opset_imports=dict(_OPSETS), name=name)
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}
        self._node_count = self._constant_count = 0

    def serialize(self) -> bytes:
        model = ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="edgespec")
        return bytes(ir.to_proto(model).SerializeToString())

    def input(self, name: str, dtype: ir.DataType, shape: Dimensions) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=self._shape(shape))
        self._graph.inputs.append(value)
        return value

    def output(
        self, value: ir.Value, name: str, shape: Dimensions, dtype: ir.DataType = ir.DataType.FLOAT
    ) -> None:
        value.name, value.shape = name, self._shape(shape)
        value.type = ir.TensorType(dtype)
        self._graph.outputs.append(value)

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

    def floats(self, values: ArrayLike) -> ir.Value:
        return self._constant(np.array(values, np.float32))

    def integers(self, values: int | Sequence[int]) -> ir.Value:
        return self._constant(np.array(values, np.int64))

    def reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", value, self.integers(shape))

    def scale(self, value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else self.op("Mul", value, self.floats(factor))

    def to_float(self, value: ir.Value) -> ir.Value:
        return self.op("Cast", value, to=int(ir.DataType.FLOAT))

    def has(self, name: str) -> bool:
        return name in self._tensors

    def stored(self, name: str) -> ir.Value:
        """An f16 or f32 tensor, as it is."""
        tensor = self._tensors[name]
        return self._external(name, _FLOAT_TYPES[tensor.precision], tensor.shape, tensor.offset)

    def product(self, x: ir.Value, name: str, accuracy_level: int) -> ir.Value:
        """[1, rows, inputs] -> [1, rows, outputs], by the named matrix."""
        tensor = self._tensors[name]
        if tensor.scales_offset is None:
            # The runtime folds the cast and the transposition when it loads the graph.
            matrix = self.op("Transpose", self.to_float(self.stored(name)), perm=[1, 0])
            return self.op("MatMul", x, matrix)
        (outputs, inputs), bits = tensor.shape, BITS[tensor.precision]
        shape = (outputs, inputs // BLOCK, BLOCK * bits // 8)
        return self.op(
            f"{CONTRIB}.MatMulNBits",
            x,
            self._external(name, ir.DataType.UINT8, shape, tensor.offset),
            self._scales(name, tensor.scales_offset),
            K=inputs,
            N=outputs,
            bits=bits,
            block_size=BLOCK,
            accuracy_level=accuracy_level,
        )

    def lookup(self, name: str, ids: ir.Value) -> ir.Value:
        """[rows] -> those rows of the named matrix, in float32."""
        tensor = self._tensors[name]
        if tensor.scales_offset is None:
            return self.to_float(self.op("Gather", self.stored(name), ids))
        (rows, columns), bits = tensor.shape, BITS[tensor.precision]
        # A second view of the same bytes, as a tied head needs them in another shape.
        shape = (rows, columns * bits // 8)
        found = self.op(
            f"{CONTRIB}.GatherBlockQuantized",
            self._external(f"{name}.rows", ir.DataType.UINT8, shape, tensor.offset),
            ids,
            self._scales(name, tensor.scales_offset),
            bits=bits,
            block_size=BLOCK,
            gather_axis=0,
            quantize_axis=1,
        )
        # Level 0 times a negative scale is -0.0, of which QNN's norm makes nonsense. This clears
        # the sign and changes no other value. Adding a true zero would be optimised away.
        return self.op("Add", found, self.floats(1e-30))

    def _shape(self, shape: Dimensions) -> ir.Shape:
        return ir.Shape([self._sizes.get(str(size), size) for size in shape])

    def _scales(self, name: str, offset: int) -> ir.Value:
        rows, columns = self._tensors[name].shape
        shape = (rows, columns // BLOCK)
        return self.to_float(self._external(f"{name}.scales", ir.DataType.FLOAT16, shape, offset))

    def _external(
        self, name: str, dtype: ir.DataType, shape: tuple[int, ...], offset: int
    ) -> ir.Value:
        if name in self._graph.initializers:
            return self._graph.initializers[name]
        length = math.prod(shape) * int(dtype.itemsize)
        return self._initializer(
            ir.ExternalTensor(
                self._files[name.removesuffix(".rows").removesuffix(".scales")],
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
