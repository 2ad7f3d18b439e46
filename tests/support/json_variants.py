"""Generates malformed variants of a JSON value."""


def iterate_variants(value, get_replacements, path=()):
    """Yields (path, copy of `value`), with each nested value replaced by each replacement.

    `get_replacements` is called once for each path. The copies share their unchanged parts.
    """
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        item_path = (*path, key)
        replaced = [(item_path, replacement) for replacement in get_replacements()]
        nested = iterate_variants(value[key], get_replacements, item_path)
        for variant_path, item in (*replaced, *nested):
            variant = value.copy()
            variant[key] = item
            yield variant_path, variant
