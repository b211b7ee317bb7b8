"""Both gains of each model's fastest engine, against the line where a peer would be as fast."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from sparsegate.bench.results import Results, gain

TITLES = {
    "peer": "Kernel gain: over the fastest peer on the same weights",
    "dense": "Release gain: over the fastest stock runtime in fp32",
}
MARKERS = "osD^vP"


def write_plot(found: Results, caption: str, path: Path) -> None:
    models = list(dict.fromkeys(cell.model for cell in found.cells))
    batches = sorted({cell.batch for cell in found.cells})
    figure = Figure(figsize=(12, 2.2 + 0.32 * len(models)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (baseline, title) in zip(panels, TITLES.items(), strict=True):
        for index, batch in enumerate(batches):
            points = [
                (max(gain(entry, getattr(cell, baseline)) or 0 for entry in right), models.index(cell.model))
                for cell in found.cells
                if cell.batch == batch and getattr(cell, baseline)
                if (right := [entry for entry in cell.engines if not entry.wrong])
            ]
            gains, places = [point[0] for point in points], [point[1] for point in points]
            panel.plot(gains, places, MARKERS[index % len(MARKERS)], alpha=0.8, label=f"batch {batch}")
        panel.axvline(1, color="black", linewidth=1)
        panel.set_xscale("log", base=2)
        panel.set_xlim(min(0.5, panel.get_xlim()[0]), max(4, panel.get_xlim()[1]))
        panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.set_title(title, fontsize=10)
        panel.grid(alpha=0.3)
    panels[0].set_yticks(range(len(models)), models)
    panels[0].set_ylim(len(models) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    figure.supxlabel(f"Ratios of p50, for the fastest engine.\n{caption}", fontsize=8)
    figure.savefig(path, dpi=110)
