"""The command line, and the exit code for each kind of failure."""

import errno
import sys
import traceback
from typing import Annotated

from typer import Exit, Option, Typer

from sparsegate.engines.cuda import with_torch
from sparsegate.engines.errors import EngineError, HostLacks, Refused
from sparsegate.exporter.cli import bench, build, doctor, gate, init, monitor, releases, sweep
from sparsegate.exporter.cli.terminal import errors, say
from sparsegate.parity.errors import BadInput

REFUSED, BAD_INPUT, HOST_LACKS, INTERNAL = 1, 2, 3, 4
HOST_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EIO)

app = Typer(
    help="Compress a trading model, and release an engine only if it trades like the dense one.",
    epilog="Exit codes: 0 released or passed, 1 refused, 2 bad input, 3 this host lacks something, 4 internal error.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(doctor.doctor, init.init, build.build, gate.gate, releases.verify, releases.rollback),
    *(monitor.monitor, bench.bench, sweep.sweep, build.demo),
):
    app.command()(command)


def show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"sparsegate {version('sparsegate')}")
        raise Exit


@app.callback()
def common_options(
    _: Annotated[bool, Option("--version", callback=show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    pass


def explain(error: Exception) -> tuple[int, str]:
    match error:
        case Refused():
            return REFUSED, f"Refused: {error}"
        case HostLacks():
            return HOST_LACKS, f"Error: {error}"
        case BadInput() | EngineError():
            return BAD_INPUT, f"Error: {error}"
        case ModuleNotFoundError(name=str(name)) if not name.startswith("sparsegate"):
            return HOST_LACKS, f"Error: {name} is not installed. Install sparsegate with its 'build' or 'gpu' extra"
        case MemoryError():
            return HOST_LACKS, "Error: this host ran out of memory"
        case RuntimeError() if remedy := with_torch.remedy(error):
            return HOST_LACKS, f"Error: torch cannot use the GPU. {remedy}"
        case OSError() if error.errno in HOST_ERRNOS:
            return HOST_LACKS, f"Error: {error}"
        case OSError() if error.filename:
            return BAD_INPUT, f"Error: {error.filename}: {error.strerror}"
    return INTERNAL, "".join(traceback.format_exception(error)) + "This is a fault in sparsegate, not in your files."


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="sparsegate")
    except Exception as error:
        code, message = explain(error)
        errors.print(message, soft_wrap=True)
        sys.exit(code)
