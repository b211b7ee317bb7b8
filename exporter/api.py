"""The pipeline from Python, on a live module and a DataFrame."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pandas import DataFrame
from torch import nn

from sparsegate.exporter.config import parse_config
from sparsegate.exporter.job import Job
from sparsegate.exporter.models.baking import copy_of
from sparsegate.exporter.pipeline import build as pipeline
from sparsegate.exporter.pipeline.build import Result
from sparsegate.exporter.progress import Progress, silent


def build(
    model: nn.Module,
    data: DataFrame | str | Path,
    config: dict[str, Any],
    out: str | Path = "release",
    *,
    recipe: str | None = None,
    targets: Sequence[str] = (),
    replace: bool = False,
    root: str | Path = ".",
    progress: Progress = silent,
) -> Result:
    """`config` has the sections of ckpt.toml, and `root` stands for its folder. `model` is left as it is."""
    settings = parse_config(config, "config")
    dense = copy_of(model).cpu().float()
    job = Job.of(settings, Path(root), dense, data if isinstance(data, DataFrame) else Path(data))
    return pipeline.build(job, Path(out), recipe, targets, replace=replace, progress=progress)
