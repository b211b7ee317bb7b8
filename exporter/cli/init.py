"""`sparsegate init`."""

from pathlib import Path
from typing import Annotated

import typer


def init(
    checkpoint: Annotated[Path, typer.Argument(help="The model's checkpoint.")],
    data: Annotated[Path, typer.Argument(help="Market data: a file, a folder or a quoted pattern.")],
    config: Annotated[Path | None, typer.Option(help="Where to write. By default, beside the checkpoint.")] = None,
) -> None:
    """Look at a checkpoint and its market data, and write a commented config for you to finish."""
    from shlex import join

    from sparsegate.exporter.cli.config_template import write_config
    from sparsegate.exporter.cli.terminal import say
    from sparsegate.exporter.marks import MARK

    path = config or checkpoint.with_suffix(".toml")
    left = write_config(checkpoint, data, path)
    say(f'Wrote {path}. Replace "{MARK}" in these keys, which cannot be guessed:', "bold")
    for key in left:
        say(f"  {key}")
    say(f"Then run: {join(['sparsegate', 'build', str(checkpoint), *(['--config', str(config)] if config else [])])}")
