"""The layers are held by import-linter. This holds the modules within a layer."""

from graphlib import TopologicalSorter

import grimp


def test_no_two_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("solorl", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100
