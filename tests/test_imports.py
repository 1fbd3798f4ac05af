"""No module or package imports itself by way of others, even inside a function."""

import graphlib
from collections import defaultdict

import grimp
import pytest

# Converting is a part of export, and the rest of `gguf` lies under both export and the runtime.
APART = ("edgespec.gguf.",)


@pytest.mark.parametrize("packages", [False, True], ids=["modules", "packages"])
def test_there_is_no_import_circle(packages):
    graph, edges = grimp.build_graph("edgespec", cache_dir=None), defaultdict(set)
    for module in graph.modules:
        for imported in graph.find_modules_directly_imported_by(module) - {"edgespec"}:  # `_native`
            a, b = module.split("."), imported.split(".")
            if packages:  # the two siblings that they lie in
                shared = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), 0)
                if not shared or module.startswith(APART) or imported.startswith(APART):
                    continue
                a, b = a[: shared + 1], b[: shared + 1]
            edges[".".join(a)].add(".".join(b))
    assert len(edges) > 50
    graphlib.TopologicalSorter(edges).prepare()
