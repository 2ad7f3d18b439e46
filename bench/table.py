"""A Markdown table that is printed row by row."""

from collections.abc import Sequence

LABEL_WIDTH = 18
VALUE_WIDTH = 7


class Table:
    def __init__(self, labels: Sequence[str], values: Sequence[str]) -> None:
        self._widths = [LABEL_WIDTH] * len(labels)
        self._widths += [max(VALUE_WIDTH, len(name)) for name in values]
        self._print_cells([*labels, *values])
        self._print_cells(["-" * width for width in self._widths])

    def print_row(self, labels: Sequence[str], values: Sequence[float | None]) -> None:
        self._print_cells([*labels, *map(_format_value, values)])

    def _print_cells(self, cells: Sequence[str]) -> None:
        padded = (cell.ljust(width) for cell, width in zip(cells, self._widths, strict=True))
        print("|", " | ".join(padded), "|", flush=True)


def _format_value(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
