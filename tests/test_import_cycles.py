"""import-linter finds cycles among sibling modules. This also finds those through a package's __init__."""

from graphlib import TopologicalSorter

import grimp


def test_import_graph_is_acyclic():
    graph = grimp.build_graph("typicality", "typicality_service", cache_dir=None)  # counts TYPE_CHECKING
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError, which lists the cycle
    assert order.index("typicality.index.queries") < order.index("typicality.index.index")
