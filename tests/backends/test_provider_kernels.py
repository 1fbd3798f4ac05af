"""Each node of a provider's graph against the kernels that the provider publishes.

The tables are from ONNX Runtime's docs/OperatorKernels.md, DirectML's OperatorRegistration.cpp and
CoreML's MLProgram builders, as of 1.32. They give the types of a node's first input.
"""

import onnx
import pytest
import tiny_models
from onnx import TensorProto

from edgespec.backends.onnx.providers import PROVIDERS

HALF, BYTE = {TensorProto.FLOAT16}, {TensorProto.UINT8}
FLOATS = HALF | {TensorProto.FLOAT}
NUMBERS = FLOATS | {TensorProto.INT32, TensorProto.INT64}


def kernels(*groups):
    return {operator: types for types, names in groups for operator in names.split()}


ON_GPUS = kernels(
    (NUMBERS, "Abs Add Cast Concat Div Gather Max Mul ReduceMax Reshape Slice Split Sub TopK"),
    (NUMBERS, "Transpose"),
    (FLOATS, "Clip FastGelu Log MatMul MatMulNBits Pad ReduceMean Sigmoid Softmax Sqrt Tanh"),
    (FLOATS, "SimplifiedLayerNormalization SkipSimplifiedLayerNormalization ScatterND"),
)
KERNELS = {
    "cuda": ON_GPUS
    | kernels((FLOATS, "Gelu"), (HALF, "GroupQueryAttention"), (BYTE, "GatherBlockQuantized")),
    # Its GroupQueryAttention is left out, since it ignores rope, windows and soft caps.
    "directml": ON_GPUS,
    "coreml": kernels(
        (FLOATS, "Add Concat Div Gather Gelu MatMul Max Mul ReduceMax ReduceMean Reshape Sigmoid"),
        (FLOATS, "Softmax Split Sqrt Squeeze Sub Tanh Transpose"),
        (NUMBERS, "Cast"),
    ),
}
LATEST_OPSET = {"cuda": 21, "directml": 17, "coreml": 21}  # DirectML's ScatterND ends there
# Operators whose further inputs must be known as the graph loads.
CONSTANT_INPUTS = {"MatMulNBits", "ReduceMax", "ReduceMean", "Reshape", "Split", "Squeeze", "TopK"}


def faults(path, provider):
    """A lookup of the tokens or positions may stay on the CPU, but for a captured pass."""
    model, settings = onnx.load(path, load_external_data=False), PROVIDERS[provider]
    assert model.opset_import[0].version <= LATEST_OPSET[provider]
    types = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
    types |= {each.name: each.data_type for each in model.graph.initializer}
    constant, computed = {"", *(each.name for each in model.graph.initializer)}, set()
    for node in model.graph.node:
        operator, first = node.op_type, types[node.input[0]]
        made = {"Shape": TensorProto.INT64, "Cast": node.attribute and node.attribute[0].i}
        made["GatherBlockQuantized"] = types.get(node.input[2]) if len(node.input) > 2 else None
        types |= dict.fromkeys(node.output, made.get(operator, first))
        if constant.issuperset(node.input) or (operator == "Shape" and settings.fixed_rows):
            constant.update(node.output)
            continue
        if operator.startswith("MatMul") or not computed.isdisjoint(node.input):
            computed.update(node.output)
        elif not settings.capture_option:
            continue
        if first not in KERNELS[provider].get(operator, ()):
            yield f"{node.name}: no kernel"
        if operator in CONSTANT_INPUTS and not constant.issuperset(node.input[1:]):
            yield f"{node.name}: an input is not constant"
        if (provider, operator) in {("cuda", "GatherBlockQuantized"), ("directml", "MatMulNBits")}:
            yield from [f"{node.name}: no zero points"] * (len(node.input) < 4)


@pytest.fixture(scope="module", params=["llama2", "gemma2", "qwen3", "phi3"])
def graphs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    tiny_models.write_tiny_checkpoint(folder, family=request.param)
    held = tiny_models.write_bundle(folder, folder / "bundle", "int4").manifest.target.graphs
    return {kind: folder / "bundle" / name for kind, name in held.items()}


@pytest.mark.parametrize("provider", KERNELS)
def test_the_provider_has_a_kernel_for_every_node(graphs, provider):
    kind = next(kind for kind in PROVIDERS[provider].graphs if kind in graphs)
    assert kind.endswith("f16") and list(faults(graphs[kind], provider)) == []


def test_the_plain_graph_would_not_do(graphs):
    assert any("MatMulNBits" in fault for fault in faults(graphs["plain"], "coreml"))
    assert any("Shape" in fault for fault in faults(graphs["plain"], "cuda"))
