"""Gemini accepts a recursive schema only if every reference cycle has an optional property."""

from collections.abc import Iterable, Mapping

from streamweir.providers.json_schema.keywords import iter_subschemas
from streamweir.providers.json_schema.normalizer import DEFS_PREFIX
from streamweir.stream.wire import JsonObject

# An object schema, and the name of one of its required properties.
_Property = tuple[JsonObject, str]
# For each `$ref` that a definition requires, the innermost required properties that contain it.
_Edges = dict[str, list[_Property]]


def make_cycles_optional(root: JsonObject) -> list[str]:
    """Makes a property of each cycle optional, in place and in linear time. Returns the names."""
    definitions = root.get("$defs", {})
    schemas = {"#": root, **{DEFS_PREFIX + name: schema for name, schema in definitions.items()}}
    graph = {reference: _find_edges(schema) for reference, schema in schemas.items()}
    postorder = list(_search_depth_first(graph, graph))
    components = _find_components(graph, postorder)
    # An edge that passes through no property cannot be removed, so the order must respect it.
    fixed_edges = {
        source: [target for target, properties in edges.items() if not properties]
        for source, edges in graph.items()
    }
    ranks = {name: rank for rank, name in enumerate(_search_depth_first(fixed_edges, postorder))}
    optional: dict[int, tuple[JsonObject, set[str]]] = {}
    for source, edges in graph.items():
        for target, properties in edges.items():
            if components[source] == components[target] and ranks[target] >= ranks[source]:
                for node, name in properties:
                    optional.setdefault(id(node), (node, set()))[1].add(name)
    for node, names in optional.values():
        node["required"] = [name for name in node["required"] if name not in names]
    return sorted({name for _, names in optional.values() for name in names})


def _find_components(graph: Mapping[str, _Edges], postorder: list[str]) -> dict[str, str]:
    """Maps each vertex to its strongly connected component, by Kosaraju's algorithm."""
    transposed: dict[str, list[str]] = {source: [] for source in graph}
    for source, edges in graph.items():
        for target in edges:
            transposed[target].append(source)
    return _search_depth_first(transposed, reversed(postorder))


def _search_depth_first(graph: Mapping[str, Iterable[str]], roots: Iterable[str]) -> dict[str, str]:
    """Maps each vertex, in postorder, to the first of `roots` that reaches it."""
    visited: set[str] = set()
    finished: dict[str, str] = {}
    for root in roots:
        if root in visited:
            continue
        visited.add(root)
        stack = [(root, iter(graph[root]))]
        while stack:
            for target in stack[-1][1]:
                if target not in visited:
                    visited.add(target)
                    stack.append((target, iter(graph[target])))
                    break
            else:
                finished[stack.pop()[0]] = root
    return finished


def _find_edges(schema: JsonObject) -> _Edges:
    edges: _Edges = {}
    stack: list[tuple[JsonObject, list[_Property]]] = [(schema, [])]
    while stack:
        node, container = stack.pop()
        if "$ref" in node:
            edges.setdefault(node["$ref"], []).extend(container)
        properties = node.get("properties", {})
        required = [name for name in node.get("required", ()) if name in properties]
        stack += [(properties[name], [(node, name)]) for name in required]
        others = iter_subschemas(node | {"properties": None, "$defs": None})
        stack += [(child, container) for child in others if type(child) is dict]
    return edges
