"""A small trained model with its config and book, and the command line run in this process."""

import contextlib
import io
import shutil
from dataclasses import dataclass
from pathlib import Path

from sparsegate.exporter.cli import main


@dataclass
class Ran:
    code: int
    text: str


def run(*arguments) -> Ran:
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return Ran(stop.code, " ".join(output.getvalue().split()))
    raise AssertionError("the command did not exit")


@dataclass
class Project:
    folder: Path

    @property
    def checkpoint(self):
        return self.folder / "ckpt.pt"

    @property
    def config(self):
        return self.folder / "ckpt.toml"

    @property
    def book(self):
        return self.folder / "book.parquet"

    @property
    def out(self):
        return self.folder / "release"

    @property
    def current(self):
        return (self.out / "current").resolve()

    def build(self, *arguments) -> Ran:
        return run("build", self.checkpoint, "--out", self.out, *arguments)

    def gate(self, candidate, *arguments) -> Ran:
        return run("gate", self.checkpoint, "--candidate", candidate, *arguments)

    def configure(self, text):
        self.config.write_text(self.config.read_text() + text + "\n")

    def copy(self, folder) -> "Project":
        return Project(shutil.copytree(self.folder, folder, symlinks=True))


def released_project(folder: Path) -> tuple[Project, Ran]:
    from sparsegate.exporter.demo import write_demo

    write_demo(folder, rows=50_000, width=64)  # on fewer rows, a PnL bound passes on one host and not on another
    project = Project(folder)
    return project, project.build()
