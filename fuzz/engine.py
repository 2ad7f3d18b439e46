"""What the harnesses share: running atheris, and mutating JSON without breaking its syntax."""

import ast
import base64
import gc
import json
import random
import sys
import tempfile
import traceback
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from types import FunctionType

import atheris

from tests.providers.decoding.helpers import iterate_members

EDGE_CASE_STRINGS = [
    "",
    " ",
    "\x00é😀",
    "\ud83d",
    "a\r\n\nb",
    "x" * 600,
    "sw1.",
    "data:",
    "http://[",
]
EDGE_CASE_VALUES = [
    *(None, True, False, 0, -1, 1.5, 2**31, 2**70, 10**400, 1e308, 1e999),
    *EDGE_CASE_STRINGS,
    *([], {}, [[]], [{}], [None], {"a": 1}, json.loads("[" * 120 + "]" * 120)),
]


def instrument_modules(*name_parts):
    """Measures coverage in the imported modules whose name contains one of `name_parts`.

    Instrumenting all of `streamweir` would take longer than a short run, and slow it down.
    """
    for value in gc.get_objects():
        name = str(value.__module__) if type(value) is FunctionType else ""
        if name.startswith("streamweir.") and any(part in name for part in name_parts):
            atheris.instrument_func(value)


def run_fuzzer(check, seeds, mutate, flags):
    """Calls `check` with mutations of the bytes in `seeds`. `flags` are libFuzzer's.

    Without `mutate`, libFuzzer mutates bytes. An exception is a finding. The first input for each
    source line is saved, and the run continues.
    """
    directory, locations = Path(tempfile.mkdtemp(prefix="streamweir-fuzz-")), set()
    (corpus := directory / "corpus").mkdir()
    for index, seed in enumerate(seeds):
        (corpus / str(index)).write_bytes(seed)

    def check_input(data):
        try:
            check(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            location = frame.filename, frame.lineno, str(error).partition(":")[0][:30]
            if location not in locations:
                locations.add(location)
                (path := directory / f"finding-{len(locations)}").write_bytes(data)
                print(f"FINDING {path}\n{traceback.format_exc(-4)[-3000:]}", file=sys.stderr)

    defaults = [f"-artifact_prefix={directory}/", "-max_len=16384", "-len_control=0", "-timeout=60"]
    arguments = [sys.argv[0], str(corpus), *defaults, *flags]
    atheris.Setup(arguments, check_input, **({"custom_mutator": mutate} if mutate else {}))
    atheris.Fuzz()


def split_chunks(body):
    size = len(body) % 61 + 1
    return [body[offset : offset + size] for offset in range(0, len(body), size)]


def encode_json(value):
    return json.dumps(value, separators=(",", ":")).encode()


def collect_literal_fields(paths):
    """Yields the fields of each dict literal in the Python files `paths`."""
    for path in paths:
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        for node in (node for node in nodes if isinstance(node, ast.Dict)):
            for key, value in zip(node.keys, node.values, strict=True):
                with suppress(ValueError, TypeError):
                    yield (
                        str(ast.literal_eval(key)),
                        json.loads(json.dumps(ast.literal_eval(value))),
                    )


class JsonMutator:
    """Replaces, inserts and deletes values. It takes new ones from `seeds` and `extra_fields`."""

    def __init__(self, seeds, extra_fields, max_mutation_count):
        self._seeds = list(map(encode_json, seeds))
        self._max_mutation_count = max_mutation_count
        fields = [(key, parent[key]) for seed in seeds for parent, key in iterate_members(seed)]
        self._values_by_name = defaultdict(list)
        # The fields that occur in the same object as a field with this name.
        self._siblings_by_name = defaultdict(list)
        self._fields = list({repr(field): field for field in [*fields, *extra_fields]}.values())
        for name, value in self._fields:
            self._values_by_name[name].append(value)
            for key in value if isinstance(value, dict) else ():
                self._siblings_by_name[key] += value.items()

    def __call__(self, data, max_size, seed):
        generator = random.Random(seed)
        with suppress(ValueError, RecursionError):
            # The corpus drifts towards invalid inputs, so half of the mutations start from a seed.
            document = json.loads(generator.choice([data, generator.choice(self._seeds)]))
            for _ in range(generator.randint(1, self._max_mutation_count)):
                self._mutate_document(document, generator)
            if len(mutated := encode_json(document)) <= max_size:
                return mutated
        return data

    def _mutate_document(self, document, generator):
        if not (locations := list(iterate_members(document))):
            return
        parent, key = generator.choice(locations)

        is_member_of_object = isinstance(parent, dict)

        def choose_copy(values):
            return json.loads(json.dumps(generator.choice(values)))

        match generator.randrange(11):
            case 0:
                del parent[key]
            case 1 | 2:
                parent[key] = choose_copy(EDGE_CASE_VALUES)
            case 3 | 4 if isinstance(parent[key], str):
                parent[key] = self._mutate_string(parent[key], generator)
            case 3 | 4 if type(parent[key]) is int:
                parent[key] += generator.randint(-3, 3)
            case 5 | 6 if self._values_by_name.get(key):
                parent[key] = choose_copy(self._values_by_name[key])
            case 7 if is_member_of_object:
                parent[generator.choice(EDGE_CASE_STRINGS)] = choose_copy([parent[key]])
            case 8 if is_member_of_object:
                # Ids that must match, such as a call's and its result's, change together.
                old_value, new_value = parent[key], choose_copy(EDGE_CASE_VALUES)
                for container, name in locations:
                    if name == key or container[name] == old_value:
                        container[name] = new_value
            case _ if not is_member_of_object:
                similar_items = self._find_similar_items(parent[key], generator)
                parent.insert(key, choose_copy(generator.choice([parent, similar_items])))
            case _:
                siblings = self._siblings_by_name.get(key, self._fields)
                name, value = choose_copy(generator.choice([siblings, self._fields]))
                parent[str(name)] = value

    def _find_similar_items(self, item, generator):
        """Samples list items from the seeds that share a field name with `item`."""
        names = item.keys() if isinstance(item, dict) else set()
        values = self._values_by_name[generator.randrange(3)]
        sample = generator.sample(values, min(len(values), 30))
        return [value for value in sample if isinstance(value, dict) and names & value.keys()] or [
            item
        ]

    def _mutate_string(self, text, generator):
        """Mutates inside JSON and base64, which is how a signature envelope is nested."""
        with suppress(ValueError):
            if isinstance(document := json.loads(text), dict | list) and generator.random() < 0.8:
                self._mutate_document(document, generator)
                return json.dumps(document)
        segments = text.split(".")
        index = generator.randrange(len(segments))
        with suppress(ValueError):
            decoded = base64.urlsafe_b64decode(segments[index]).decode()
            if decoded.startswith(("[", "{", "sw1.")):
                mutated = self._mutate_string(decoded, generator).encode()
                segments[index] = base64.urlsafe_b64encode(mutated).decode()
                return ".".join(segments)
        if generator.random() < 0.3:
            return text + generator.choice(EDGE_CASE_STRINGS)
        data = text.encode(errors="replace")
        return atheris.Mutate(data, len(data) + 20).decode(errors="replace")
