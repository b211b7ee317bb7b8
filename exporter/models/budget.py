"""How much memory a checkpoint may take. A zip's members and a tensor's strides can both claim any amount."""

import zipfile
from pathlib import Path

from sparsegate.exporter.errors import TooLarge

FLOOR, TIMES_ITS_SIZE = 64 * 2**20, 32


class MemoryBudget:
    """Charged before each allocation."""

    def __init__(self, path: Path) -> None:
        self.path, self.size, self.spent = path, path.stat().st_size, 0

    def spend(self, count: int) -> None:
        self.spent += count
        if self.spent > FLOOR + TIMES_ITS_SIZE * self.size:
            raise TooLarge(
                f"{self.path} has {self.size:,} bytes and would expand to {self.spent:,} or more. The limit is "
                f"{FLOOR >> 20} MiB plus {TIMES_ITS_SIZE} times its size. Save it again, from contiguous tensors."
            )

    def unzip(self, archive: zipfile.ZipFile, name: str, most: int | None = None) -> bytes:
        """A member, or its first bytes. No more is inflated than its header claims."""
        member = archive.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile bounds no other method
            raise ValueError(f"'{name}' is compressed by another method than deflate, so unzip it first")
        self.spend(count := member.file_size if most is None else most)
        with archive.open(member) as file:
            return file.read(count)
