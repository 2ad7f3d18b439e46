"""Parses a model id into a family, a variant and a version, to find the closest known model."""

import re
from collections.abc import Iterable
from typing import Final, NamedTuple

# Clouds write `us.anthropic.claude-…-v1:0` and `claude-…@20251001`.
_CLOUD_PREFIX: Final = re.compile(r"^(?:ft:|(?:[a-z-]+\.)+(?=[a-z]))")
_SUFFIX: Final = re.compile(r"(?:-v\d+)?[:@].*|-\d{4}.*|-(?:preview|exp|latest)\b.*")
_SEPARATOR: Final = re.compile(r"[-._ ]")
# gpt-oss is not in the gpt family, and grok-4.20 was released before grok-4.3.
_ID_REWRITES: Final = {
    "gpt-oss": "gptoss",
    "gpt-4o": "gpt-4-omni",
    "grok-4.20": "grok-4.2",
    "nano-banana": "image",
}
# A model with one of these in its id has other inputs or tools than the rest of its family.
_SPECIALIZED_VARIANTS: Final = frozenset({"image", "audio", "search"})


class ParsedModelId(NamedTuple):
    """`gemini-3.5-flash-lite` has family gemini, variant {flash, lite} and version (3, 5)."""

    family: str
    variant: frozenset[str]
    version: tuple[int, ...]


def parse_model_id(model: str) -> ParsedModelId:
    name = _CLOUD_PREFIX.sub("", model.lower().rpartition("/")[2])
    name = _SUFFIX.sub("", name)
    for substring, replacement in _ID_REWRITES.items():
        name = name.replace(substring, replacement)
    family, *segments = _SEPARATOR.split(name)
    version = [int(segment) for segment in segments if segment.isdecimal()]
    while version and not version[-1]:
        version.pop()
    return ParsedModelId(
        family,
        frozenset(segment for segment in segments if not segment.isdecimal()),
        tuple(version),
    )


def find_closest_model(
    model: ParsedModelId, known_models: Iterable[ParsedModelId]
) -> ParsedModelId | None:
    """Returns the known model of the same family that is most similar to `model`, or None.

    It ranks by variant, then version, within the latest major version not after `model`'s.
    """
    candidates = [candidate for candidate in known_models if candidate.family == model.family]
    # Otherwise an id without a version would get the latest one: `nova-lite` is not `nova-2-lite`.
    if model in candidates:
        return model
    specialization = model.variant & _SPECIALIZED_VARIANTS
    candidates = [
        candidate
        for candidate in candidates
        if candidate.variant & _SPECIALIZED_VARIANTS == specialization
    ] or [candidate for candidate in candidates if not candidate.variant & _SPECIALIZED_VARIANTS]
    if model.version:
        older_candidates = [
            candidate for candidate in candidates if candidate.version[:1] <= model.version[:1]
        ]
        major_version = max((candidate.version[:1] for candidate in older_candidates), default=())
        candidates = [
            candidate
            for candidate in older_candidates
            if (candidate.version and candidate.version[:1] == major_version)
            or (not candidate.version and candidate.variant & model.variant)
        ]

    def rank_candidate(candidate: ParsedModelId) -> tuple[object, ...]:
        is_not_newer = not model.version or candidate.version <= model.version
        version = (
            candidate.version if is_not_newer else tuple(-number for number in candidate.version)
        )
        return (
            len(candidate.variant & model.variant),
            is_not_newer,
            version,
            -len(candidate.variant - model.variant),
        )

    return max(candidates, key=rank_candidate, default=None)
