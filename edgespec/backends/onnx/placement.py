"""How much of a model a provider took. ONNX Runtime silently leaves the rest to the CPU."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgespec.backends.onnx.providers import Provider
from edgespec.bundle.manifest import Tensor
from edgespec.errors import EdgespecError

LEAST_SHARE = 0.5  # below it, the provider is refused
FULL_SHARE = 0.95  # below it, the provider is never the default
_PRODUCT = re.compile(r"(Fused)?MatMul(NBits.*)?|Gemm")
_MATRICES = re.compile(r"\((.+?)\)")  # in a product's name


@dataclass(frozen=True)
class Placement:
    nodes: dict[str, int]  # by provider
    weight_share: float  # of the bytes that a pass reads, on the provider that was asked for

    def describe(self) -> str:
        total = sum(self.nodes.values())
        shares = ", ".join(f"{n} of {total} nodes on {name}" for name, n in self.nodes.items())
        return f"{shares}; it took {self.weight_share:.0%} of the weights"


def placement(session: Any, provider: Provider, tensors: Mapping[str, Tensor]) -> Placement:
    """Refuses a provider that took too little."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        raise EdgespecError(f"checking that {provider.name} takes work needs onnxruntime 1.24")
    nodes = [
        (part.ep_name, node)
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
    ]
    products = [(owner, node.name) for owner, node in nodes if _PRODUCT.fullmatch(node.op_type)]
    taken = Counter[str]()
    for owner, name in products:
        matrices = ",".join(_MATRICES.findall(name)).split(",")
        taken[owner] += sum(tensors[each].nbytes for each in matrices if each in tensors)
    if not taken.total():  # a graph that does not name its matrices, whose products count alike
        taken = Counter(owner for owner, _ in products)
    if (share := taken[provider.name] / max(taken.total(), 1)) < LEAST_SHARE:
        raise EdgespecError(
            f"{provider.name} took {share:.0%} of the model's weights, so it would run on the "
            "CPU: the provider has no device here, or does not support these weights"
        )
    return Placement(dict(Counter(owner for owner, _ in nodes)), share)
