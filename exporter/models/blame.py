"""Find the line of the user's model behind a call, or behind an error raised deep inside torch."""

import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

_OURS, _TORCH = Path(__file__).parents[1], Path(torch.__file__).parent


class Site(NamedTuple):
    """The instruction of the user's code that makes a call."""

    file: str
    line: int
    offset: int

    def __str__(self) -> str:
        return _quoted(traceback.FrameSummary(self.file, self.line, ""))


def call_site() -> Site | None:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith((f"{_OURS}/", f"{_TORCH}/")):
            return Site(frame.f_code.co_filename, line, frame.f_lasti)
    return None


def user_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost frame that belongs to no library, as " (file, line N: code)", or nothing."""
    libraries = ("site-packages", "dist-packages", str(Path(traceback.__file__).parent))
    own = [
        frame
        for frame in frames
        if frame.line
        and not any(library in frame.filename for library in libraries)
        and not Path(frame.filename).is_relative_to(_OURS)
    ]
    return f" {_quoted(own[-1])}" if own else ""


def root_cause(error: BaseException) -> BaseException:
    return root_cause(error.__cause__) if error.__cause__ else error


def explain(error: BaseException) -> str:
    """The first line of what really went wrong, and where."""
    cause = root_cause(error)
    headline = str(cause).strip().partition("\n")[0][:300]
    return f"{type(cause).__name__}: {headline}{user_line(traceback.extract_tb(cause.__traceback__))}"


def _quoted(frame: traceback.FrameSummary) -> str:
    return f"({frame.filename}, line {frame.lineno}: {frame.line})"
