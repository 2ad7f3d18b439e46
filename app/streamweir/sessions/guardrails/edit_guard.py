"""The edit guard: rejects an edit tool call while its arguments are still streaming."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Final, Literal

from streamweir.common.regex import compile_pattern_set
from streamweir.sessions.guardrails.json_tokenizer import JsonContainer, ValueFragment
from streamweir.stream.sessions import Guard

# The number of enclosing JSON containers that are searched for an edit's path.
_MAX_ANCESTOR_DEPTH: Final = 6
_MAX_QUOTED_CHARS: Final = 200
_FILE_DIRECTIVE: Final = re.compile(
    r"(?:\*\*\* (?:(?:Add|Update|Delete) File|Move to):|rename from|rename to|copy to) (.+)"
)
# From such a marker to the next file header, a leading `-` does not mark a removed line.
_NON_DIFF_MARKER: Final = re.compile(r"[<-]{3,} ?SEARCH|From [0-9a-f]{40} ")
_NEW_TEXT_FIELD: Final = re.compile(r"(?i)new.*|replace(ment|_?with)?")
_GLOB_TOKEN: Final = re.compile(r"\*\*/|\*\*|\[[!^]?[^\]\[]+\]|.", re.DOTALL)
_WILDCARDS: Final = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def normalize_path(path: str) -> str:
    return posixpath.normpath(path.strip().replace("\\", "/"))


class GlobSet:
    """Globs as in `.gitignore`, but case-insensitive, and only a leading `/` anchors one.

    The gateway does not know the client's root, so `src/gen` has to match `/home/me/src/gen/a`.
    Raises `PatternError`.
    """

    def __init__(self, globs: Sequence[str]) -> None:
        self._globs = globs
        self._patterns = compile_pattern_set(tuple(map(_translate_glob, globs))) if globs else None

    def find_match(self, name: str) -> str | None:
        """Return the last glob that matches `name`, unless that glob starts with `!`."""
        indexes = self._patterns.find_matching_indexes(name.encode()) if self._patterns else None
        glob = self._globs[max(indexes)] if indexes else None
        return None if glob is None or glob.startswith("!") else glob


def _translate_glob(glob: str) -> str:
    glob = normalize_path(glob.removeprefix("!"))
    start = "^/*" if glob.startswith("/") else "(?:^|/)"
    parts = map(_translate_glob_token, _GLOB_TOKEN.findall(glob.lstrip("/")))
    return f"(?is){start}{''.join(parts)}(?:/|$)"


def _translate_glob_token(part: str) -> str:
    if len(part) > 2 and part.startswith("["):
        return f"[^{part[2:]}" if part[1] == "!" else part
    return _WILDCARDS.get(part) or f"\\x{{{ord(part):x}}}"


class EditRejectedError(Exception):
    def __init__(
        self, path: str, reason: Literal["denied_path", "text_not_found"], message: str
    ) -> None:
        super().__init__(message)
        self.path, self.reason = path[:_MAX_QUOTED_CHARS], reason


class EditGuard:
    """A session's compiled `guard` settings. Raises `PatternError` for an invalid glob."""

    def __init__(self, settings: Guard) -> None:
        self.settings = settings
        self.denied_paths = GlobSet(settings.deny_paths)
        self._tools = GlobSet(settings.tools)

    def is_guarded_tool(self, tool_name: str) -> bool:
        return self._tools.find_match(tool_name) is not None


class AttachedFiles:
    """The attached files by normalized path, without those that a tool call has since edited."""

    def __init__(self, attached: Mapping[str, str], stale_paths: Iterable[str]) -> None:
        self._texts = {normalize_path(path): text for path, text in attached.items()}
        self.invalidate(stale_paths)

    def __contains__(self, path: str | None) -> bool:
        return path in self._texts

    def get_text(self, path: str) -> str:
        # Edit tools normalize line endings, so a difference in those must not reject a call.
        text = self._texts[path] = self._texts[path].replace("\r", "")
        return text

    def invalidate(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._texts.pop(path, None)


class EditChecker:
    """Checks the arguments of one tool call. `feed` raises `EditRejectedError`."""

    def __init__(self, guard: EditGuard, files: AttachedFiles) -> None:
        self.files = files
        # The attached files that the call edits.
        self.edited_paths: set[str] = set()
        self._guard = guard
        self._checker_classes: dict[str, type[_OldTextChecker | _DiffChecker]] = {
            **dict.fromkeys(guard.settings.old_text_fields, _OldTextChecker),
            **dict.fromkeys(guard.settings.diff_fields, _DiffChecker),
        }
        self._paths: dict[JsonContainer, str] = {}
        # Values that preceded their path, listed under each container that may still provide it.
        self._values_without_path: dict[JsonContainer, list[ValueFragment]] = {}
        # For each edit object, its old text (key True) and its new text (key False).
        self._replacements: dict[JsonContainer, dict[bool, str]] = {}
        # By path, the file's text after the call's replacements so far.
        self._edited_texts: dict[str, str] = {}
        self._parts: list[str] = []
        self._feed_checker: Callable[[str, bool], None] | None = None

    def feed(self, fragment: ValueFragment) -> None:
        is_path = fragment.field in self._guard.settings.path_fields
        is_checked = not is_path and fragment.field in self._checker_classes
        if not (is_path or is_checked or _NEW_TEXT_FIELD.fullmatch(fragment.field)):
            return
        self._parts.append(fragment.text)
        if is_checked:
            self._feed_checker = self._feed_checker or self._create_checker(fragment)
            self._feed_checker(fragment.text, fragment.is_last)
        if fragment.is_last:
            value = fragment._replace(text="".join(self._parts))
            self._parts, self._feed_checker = [], None
            (self._handle_path if is_path else self._handle_value)(value)

    def build_search_text(self, path: str) -> str:
        """Join the original and the edited text, since tools differ in which one they search."""
        original = self.files.get_text(path)
        return f"{original}\0{self._edited_texts[path]}" if path in self._edited_texts else original

    def check_path(self, raw_path: str) -> str:
        path = normalize_path(raw_path)
        if glob := self._guard.denied_paths.find_match(path):
            raise EditRejectedError(
                path, "denied_path", f"it may not be edited, as it matches {glob!r}"
            )
        if path in self.files:
            self.edited_paths.add(path)
        return path

    def _handle_path(self, value: ValueFragment) -> None:
        self._paths[value.container] = self.check_path(value.text)
        for early_value in self._values_without_path.pop(value.container, ()):
            if early_value.field in self._checker_classes:
                self._create_checker(early_value)(early_value.text, True)
            self._record_replacement(early_value)

    def _handle_value(self, value: ValueFragment) -> None:
        if self._find_path(value) is None:
            for container in _iter_ancestors(value):
                self._values_without_path.setdefault(container, []).append(value)
        self._record_replacement(value)

    def _record_replacement(self, value: ValueFragment) -> None:
        path, checker_class = self._find_path(value), self._checker_classes.get(value.field)
        if path is None or path not in self.files or checker_class is _DiffChecker:
            return
        texts = self._replacements.setdefault(value.container, {})
        texts[checker_class is _OldTextChecker] = value.text.replace("\r", "")
        if len(texts) == 2:
            text = self._edited_texts.get(path) or self.files.get_text(path)
            self._edited_texts[path] = text.replace(texts[True], texts[False], 1)
            del self._replacements[value.container]

    def _create_checker(self, fragment: ValueFragment) -> Callable[[str, bool], None]:
        return self._checker_classes[fragment.field](self, self._find_path(fragment)).feed

    def _find_path(self, fragment: ValueFragment) -> str | None:
        return next(filter(None, map(self._paths.get, _iter_ancestors(fragment))), None)


def _iter_ancestors(fragment: ValueFragment) -> Iterator[JsonContainer]:
    def iter_containers(container: JsonContainer | None) -> Iterator[JsonContainer]:
        while container:
            yield container
            container = container.parent

    return islice(iter_containers(fragment.container), _MAX_ANCESTOR_DEPTH)


class _OldTextChecker:
    """Tracks the first offset at which the file contains all of the old text received so far."""

    def __init__(self, edit: EditChecker, path: str | None) -> None:
        self._path = path or ""
        self._file_text = edit.build_search_text(self._path) if path in edit.files else None
        self._start = self._end = 0

    def feed(self, text: str, is_last: bool) -> None:
        file_text, text = self._file_text, text.replace("\r", "")
        if file_text is None:
            return
        if not file_text.startswith(text, self._end):
            matched_text = file_text[self._start : self._end]
            self._start = file_text.find(matched_text + text, self._start + 1)
            if self._start < 0:
                raise EditRejectedError(
                    self._path, "text_not_found", "the text to replace is not in it"
                )
            self._end = self._start + len(matched_text)
        self._end += len(text)


class _DiffChecker:
    """Checks a unified diff, or a patch with `*** Update File:` headers, line by line."""

    def __init__(self, edit: EditChecker, path: str | None) -> None:
        self._edit = edit
        self._default_path = path
        self._line_parts: list[str] = []
        # A line that starts with `--- ` is a header or a removal. The next line decides which.
        self._ambiguous_line: str | None = None
        self._select_file(path)

    def feed(self, text: str, is_last: bool) -> None:
        *line_ends, rest = (text + "\n\n" * is_last).replace("\r", "").split("\n")
        for part in line_ends:
            line, self._line_parts = "".join([*self._line_parts, part]), []
            self._check_line(line)
        self._line_parts.append(rest)

    def _check_line(self, line: str) -> None:
        ambiguous_line, self._ambiguous_line = self._ambiguous_line, None
        if ambiguous_line and line.startswith("+++ "):
            old_path, _ = (self._check_header_path(header) for header in (ambiguous_line, line))
            self._select_file(old_path)
            return
        if ambiguous_line:
            self._check_removed_line(ambiguous_line)
        if _NON_DIFF_MARKER.match(line):
            self._path = ""
        elif line.startswith("--- "):
            self._ambiguous_line = line
        elif line.startswith("-"):
            self._check_removed_line(line)
        elif directive := _FILE_DIRECTIVE.match(line):
            path = self._edit.check_path(directive[1])
            if not line.startswith("*** Move"):
                self._select_file(path)

    def _check_header_path(self, header: str) -> str | None:
        raw_path = header[4:].partition("\t")[0].strip().strip('"')
        if raw_path == "/dev/null":
            return None
        return self._edit.check_path(raw_path[2:] if raw_path[:2] in ("a/", "b/") else raw_path)

    def _select_file(self, path: str | None) -> None:
        self._path = (path if path in self._edit.files else self._default_path) or ""
        self._file_lines: set[str] | None = None

    def _check_removed_line(self, line: str) -> None:
        if self._path not in self._edit.files or not line.strip("- "):
            return
        if self._file_lines is None:
            file_text = self._edit.files.get_text(self._path)
            self._file_lines = {"", *map(str.strip, file_text.split("\n"))}
        if line[1:].strip() not in self._file_lines:
            message = f"the line to remove, {line[1 : _MAX_QUOTED_CHARS + 1]!r}, is not in it"
            raise EditRejectedError(self._path, "text_not_found", message)
