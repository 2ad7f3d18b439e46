"""Converts the content of user messages and tool results to the parts that a target can read."""

from typing import assert_never

from streamweir.common.errors import UnsupportedRequestError
from streamweir.providers.encoding.media import UnsupportedMediaError, convert_media
from streamweir.providers.encoding.normalized_messages import HistoryRules, InputPart, TextPart
from streamweir.providers.provider import Target
from streamweir.settings.catalog import ModelRules
from streamweir.stream import Media, Text


def build_text_parts(text: str) -> tuple[TextPart, ...]:
    return (TextPart(text),) if text and not text.isspace() else ()


def add_unique_warning(warnings: list[str], warning: str) -> None:
    if warning not in warnings:
        warnings.append(warning)


class InputConverter:
    __slots__ = (
        "_history_rules", "_model_rules", "_target", "_warnings", "has_account_files",
        "has_cited_documents", "has_media",
    )  # fmt: skip

    def __init__(
        self,
        target: Target,
        model_rules: ModelRules,
        history_rules: HistoryRules,
        warnings: list[str],
    ) -> None:
        self._target, self._model_rules, self._history_rules = target, model_rules, history_rules
        self._warnings = warnings
        self.has_cited_documents = self.has_account_files = self.has_media = False

    def convert_content(
        self, content: str | list[Text | Media], index: int, *, in_result: bool = False
    ) -> list[InputPart]:
        """`index` is the message's index, for the path in an error."""
        if isinstance(content, str):
            return [*build_text_parts(content)]
        parts: list[InputPart] = []
        for block_index, block in enumerate(content):
            match block.type:
                case "text":
                    parts += build_text_parts(block.text)
                case "image" | "document" | "audio" | "video":
                    path = f"messages[{index}].content[{block_index}]"
                    parts.append(self._convert_media_block(block, path, in_result))
                case _:
                    assert_never(block.type)
        return parts

    def record_file_url(self, url: str | None) -> None:
        is_account_url = self._history_rules.is_account_url
        if url and is_account_url and is_account_url(url):
            self.has_account_files = True

    def _convert_media_block(self, media: Media, path: str, in_result: bool) -> InputPart:
        target, self.has_media = self._target, True
        self.record_file_url(media.url)
        if media.citations and self._history_rules.supports_document_citations:
            self.has_cited_documents = True
        elif media.citations:
            add_unique_warning(
                self._warnings, f"`citations` was dropped: {target} cannot cite a document."
            )
        try:
            return convert_media(media, self._model_rules, self._history_rules)
        except UnsupportedMediaError as error:
            if not in_result:
                raise UnsupportedRequestError(
                    f"`{path}` cannot be sent to {target}: {error}."
                ) from None
        # The client does not control a tool's output, so a placeholder replaces the error.
        add_unique_warning(
            self._warnings, f"A tool result's {media.type} was left out: {target} cannot read it."
        )
        return TextPart(
            f"(The tool returned a file of type {media.mime_type}, which cannot be shown.)"
        )
