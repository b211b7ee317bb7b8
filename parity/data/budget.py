"""Refuse data that would not fit, as soon as the count of its rows shows that."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.errors import BadInput

MEMORY_BESIDE_FEATURES = 100  # bytes of a row's time, quotes and indices, at the peak
DISK_BESIDE_FEATURES = 300  # those, and what the gate works out for it


@dataclass
class Budget:
    name: str
    most: int  # rows
    limit: str  # in words, with what to do about it
    rows: int = 0

    @classmethod
    def of_memory(cls, name: str, settings: DataSettings, columns: int) -> Self:
        row_bytes = columns * (16 if settings.function else 4) + MEMORY_BESIDE_FEATURES
        limit = f"the limit of {settings.memory_limit_gb:g} GB. Give fewer rows, or raise [data] memory_limit_gb"
        return cls(name, int(settings.memory_limit_gb * 1e9 / row_bytes), limit)

    @classmethod
    def of_disk(cls, name: str, settings: DataSettings, columns: int) -> Self:
        folder = tempfile.gettempdir()
        free = shutil.disk_usage(folder).free
        row_bytes = columns * (12 if settings.function else 4) + DISK_BESIDE_FEATURES
        limit = f"the {free / 1e9:.3g} GB that are free in {folder}. Give fewer days, or set TMPDIR to a larger disk"
        if _is_in_memory(folder) and (memory := int(settings.memory_limit_gb * 1e9)) < free:
            advice = "Set TMPDIR to a disk, or raise [data] memory_limit_gb"
            free, limit = memory, f"the limit of {settings.memory_limit_gb:g} GB, since {folder} is memory. {advice}"
        return cls(name, free // row_bytes, limit)

    def add(self, rows: int) -> None:
        self.rows += rows
        if self.rows > self.most:
            raise BadInput(
                f"{self.name}: too large. It has {self.rows:,} rows or more, and {self.most:,} fit in {self.limit}"
            )


def _is_in_memory(folder: str) -> bool:
    """As /tmp is on many Linux hosts."""
    mounts, device = Path("/proc/self/mountinfo"), Path(folder).stat().st_dev
    tmpfs = rf"(?m)^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - tmpfs "
    return mounts.exists() and bool(re.search(tmpfs, mounts.read_text(errors="replace")))
