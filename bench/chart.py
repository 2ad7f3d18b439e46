"""Draws docs/internals/performance.svg from the comparison's results.

make bench ARGS="--json measurements.json"
python -m bench.chart measurements.json > docs/internals/performance.svg
"""

import json
import sys
from pathlib import Path

from bench.compare import compute_ratio
from bench.workloads import WORKLOADS

LEFT, TOP, ROW_HEIGHT, PIXELS_PER_UNIT = 70, 56, 38, 110
COLORS = {"default": "#0b7285", "coalesceMs=0": "#9cc9d1"}


def render_text(x: float, y: float, label: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{label}</text>'


def render_bar(x: float, y: float, width: float, color: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="13" fill="{color}"/>'


def render_chart(results: dict) -> str:
    shapes = [render_text(LEFT, 20, "The faster Rust gateway's cost divided by streamweir's")]
    for index, (variant, color) in enumerate(COLORS.items()):
        x = LEFT + index * 90
        shapes += [render_bar(x, 30, 13, color), render_text(x + 18, 41, variant)]
    right, bottom = 500.0, TOP + ROW_HEIGHT * len(WORKLOADS)
    shapes.append(f'<path d="M{LEFT + PIXELS_PER_UNIT} {TOP - 4}V{bottom}" stroke="#888"/>')
    shapes.append(render_text(LEFT + PIXELS_PER_UNIT, bottom + 14, "equal", "middle"))
    for row, (name, workload) in enumerate(WORKLOADS.items()):
        measurements, y = results[name][workload.unit], TOP + row * ROW_HEIGHT
        shapes.append(render_text(LEFT - 8, y + 19, name, "end"))
        for index, (variant, color) in enumerate(COLORS.items()):
            ratio, top = compute_ratio(measurements, variant), y + index * 15
            end = LEFT + ratio * PIXELS_PER_UNIT
            shapes.append(render_bar(LEFT, top, end - LEFT, color))
            shapes.append(
                render_text(max(end, LEFT + PIXELS_PER_UNIT) + 6, top + 11, f"{ratio:.2f}")
            )
            right = max(right, end + 50)
    size = f'width="{right:.0f}" height="{bottom + 24}"'
    start_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif"'
    background = f'<rect {size} fill="#fff"/>'
    return "\n".join([f'{start_tag} font-size="12">', background, *shapes, "</svg>"])


if __name__ == "__main__":
    print(render_chart(json.loads(Path(sys.argv[1]).read_text())))
