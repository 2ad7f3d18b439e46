"""Generators of schemas that are expensive to convert. Each size is linear in `count`."""


def make_reference(name):
    return {"$ref": f"#/$defs/{name}"}


def make_object(properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def make_root(definitions):
    properties = {"start": make_reference(next(iter(definitions)))}
    return make_object(properties) | {"$defs": definitions}


def make_many_cycles(count):
    def make_definition(index):
        successor = make_reference(f"d{(index + 1) % count}")
        return make_object({"self": make_reference(f"d{index}"), "next": successor})

    return make_root({f"d{index}": make_definition(index) for index in range(count)})


def make_wide_cycle(count):
    return make_object({f"p{index}": {"$ref": "#"} for index in range(count)})


def make_wide_object(count):
    return make_object({f"p{index}": {"type": "string"} for index in range(count)})


def make_exponential_expansion(count):
    def make_definition(index):
        child = {"allOf": [make_reference(f"d{min(index + 1, 30)}"), {}]}
        return make_object({"a": child, "b": child} if index < 30 else {})

    return make_root({f"d{index}": make_definition(index) for index in range(max(count, 31))})


def make_alias_chains(count):
    aliases = {f"d{index}": make_reference(f"d{index + 1}") for index in range(90)}
    properties = {f"p{index}": {"allOf": [make_reference("d0"), {}]} for index in range(count)}
    return make_object(properties) | {"$defs": aliases | {"d90": {"type": "string"}}}


def make_nested_merges(count):
    schema = make_wide_object(count)
    for _ in range(45):
        schema = {"allOf": [schema, {}]}
    return schema


def make_wide_union(count):
    branches = [make_object({f"p{index}": {"type": "string"}}) for index in range(count)]
    return make_object({"value": {"anyOf": branches}})


def make_many_patterns(count):
    pattern = r"^(a|b)[\u0000-\uffff]+(c|d)*"
    return make_object(
        {f"p{index}": {"type": "string", "pattern": f"{pattern}{index}"} for index in range(count)}
    )


GENERATORS = [
    make_many_cycles,
    make_wide_cycle,
    make_wide_object,
    make_exponential_expansion,
    make_alias_chains,
    make_nested_merges,
    make_wide_union,
    make_many_patterns,
]
