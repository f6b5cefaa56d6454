"""Draws the step benchmark: `python -m benchmarks.chart OUT.svg RESULTS.json ...`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

MODELS = {"flux": "FLUX.1, 1024 × 1024", "wan_480p": "Wan 14B, 81 frames of 480p"}
BARS = {
    "bf16": ("bf16", "#9a9a9a"),
    "sdnq": ("SDNQ, the fastest peer", "#c4c4c4"),
    "qtensor": ("qtensor", "#7fb0ea"),
    "qtensor_fast": ("with 8-bit attention", "#1f6fd0"),
}

if __name__ == "__main__":
    rows = [row for path in sys.argv[2:] for row in json.loads(Path(path).read_text()) if row["compiled"]]
    times = {(row["model"], row["contender"]): row["wall_ms"] for row in rows}
    figure = Figure(figsize=(8, 2), layout="constrained")
    for axes, (model, title) in zip(figure.subplots(1, 2, sharey=True), MODELS.items(), strict=True):
        labels, colors = zip(*BARS.values(), strict=True)
        lengths = [times[model, name] for name in BARS]
        axes.bar_label(axes.barh(labels, lengths, color=colors), fmt="%.1f ms", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.3 * max(lengths)), ylim=(len(BARS) - 0.4, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    figure.suptitle("One compiled step of a few blocks, on an H200. Shorter is faster.", fontsize=10)
    figure.savefig(sys.argv[1], metadata={"Date": None} if sys.argv[1].endswith(".svg") else None)
