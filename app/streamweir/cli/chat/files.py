"""Saves the files of a response."""

import mimetypes
import re
from base64 import b64decode
from itertools import count
from pathlib import Path
from typing import Final

from streamweir.cli.chat.sources import shorten_to_line
from streamweir.stream import File

# The prefix keeps a provider from choosing a name that a program loads, such as `conftest.py`.
_NAME_PREFIX: Final = "streamweir-"
_MAX_STEM_CHARS: Final = 50


def save_file(file: File, output_directory: Path) -> str:
    """Returns a notice for the user. An existing file is never replaced, and no URL is fetched."""
    label = shorten_to_line(file.name or file.mime_type)
    if file.data is None:
        location = " ".join((file.url or file.file_id or "no location").split())
        return f"The provider holds the file {label}: {location}"
    try:
        path = _write_new_file(output_directory, *_build_name(file), b64decode(file.data))
    except OSError as error:
        return f"The file {label} could not be saved in {output_directory}: {error.strerror}."
    except ValueError:
        return f"The file {label} was not saved, because its `data` is not base64."
    return f"Saved {path}"


def _build_name(file: File) -> tuple[str, str]:
    """Returns the stem and the suffix."""
    base_name = re.split(r"[/\\]", file.name or "")[-1]
    path = Path(_NAME_PREFIX + (re.sub(r"[^\w.-]", "_", base_name) or "file"))
    default_suffix = mimetypes.guess_extension(file.mime_type.partition(";")[0]) or ".bin"
    return path.stem[:_MAX_STEM_CHARS], path.suffix[:10] or default_suffix


def _write_new_file(directory: Path, stem: str, suffix: str, content: bytes) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        path = directory / (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix)
        try:
            with path.open("xb") as output:
                output.write(content)
            break
        except FileExistsError:
            continue
    return path
