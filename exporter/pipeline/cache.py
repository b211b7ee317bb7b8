"""Finished stages, kept under a digest of everything that went into them."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from sparsegate.engines.release.manifest import hash_files
from sparsegate.engines.release.store import Store

INDEX = "stage.json"
KEPT_SECONDS = 7 * 86_400


def digest(*parts: str | bytes | memoryview) -> str:
    return hashlib.sha256(
        b"".join(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    ).hexdigest()[:32]


def code_digest(package: Path, *patterns: str) -> str:
    return digest(*(path.read_bytes() for pattern in patterns for path in sorted(package.glob(pattern))))


class StageCache:
    def __init__(self, out: Path, name: str = ".cache", kept_seconds: float = KEPT_SECONDS) -> None:
        self.store, self.root = Store(out), out / name
        self.root.mkdir(parents=True, exist_ok=True)
        for folder in self.root.iterdir():
            if time.time() - folder.stat().st_mtime > kept_seconds:
                shutil.rmtree(folder, ignore_errors=True)

    def has(self, key: str) -> bool:
        return _is_whole(self.root / key)

    def get(self, key: str, make: Callable[[Path], object]) -> Path:
        """The stage's folder. `make` fills an empty one unless a whole one is there."""
        folder = self.root / key
        if not _is_whole(folder):
            with self.store.staging() as staged:
                make(staged)
                (staged / INDEX).write_text(json.dumps(hash_files(staged)))
                with self.store.locked():
                    if not _is_whole(folder):  # another build may have finished it meanwhile
                        shutil.rmtree(folder, ignore_errors=True)
                        staged.rename(folder)
        folder.touch()
        return folder


def _is_whole(folder: Path) -> bool:
    try:
        found = hash_files(folder)
        return bool(found.pop(INDEX) and found == json.loads((folder / INDEX).read_bytes()))
    except (OSError, ValueError, KeyError):
        return False
