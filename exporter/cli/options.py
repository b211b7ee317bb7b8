"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Checkpoint = Annotated[Path, Argument(metavar="CKPT", help="The dense model's checkpoint.", show_default=False)]
ConfigFile = Annotated[Path | None, Option("--config", help="The config. By default, CKPT's name with .toml.")]
DataFile = Annotated[Path | None, Option("--data", help="Market data, in place of the config's.")]
RayAddress = Annotated[str | None, Option("--ray", metavar="ADDRESS", help="Spread the rows over this Ray cluster.")]
ReleaseFolder = Annotated[Path, Argument(metavar="RELEASE", help="An output folder, or one release in it.")]
TargetNames = Annotated[
    list[str] | None, Option("--target", help="An engine, once for each. By default, all that this host can run.")
]
