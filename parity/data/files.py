"""From a file, a folder, a zip or a pattern to the tables in it."""

import re
from pathlib import Path
from zipfile import Path as ZipPath

from sparsegate.parity.data.columnar import FeatherTable, NpzTable, ParquetTable
from sparsegate.parity.data.dbn import DbnTable
from sparsegate.parity.data.lobster import LobsterTable, pair_of
from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.table import File, Table, reading
from sparsegate.parity.data.text import TextTable
from sparsegate.parity.data.vendors import BINANCE, binance_columns
from sparsegate.parity.errors import BadInput

BINARY: dict[str, type[ParquetTable | FeatherTable | DbnTable]] = {
    **dict.fromkeys(("parquet", "parq", "pq"), ParquetTable),
    **dict.fromkeys(("feather", "arrow", "ipc"), FeatherTable),
    "dbn": DbnTable,
}
IN_FOLDERS = {*BINARY, "npz", "csv", "tsv", "zip"}  # not txt, which is more often a README
NOT_READ = {"xlsx", "xls", "h5", "hdf5", "pkl", "pickle", "pt", "npy", "json", "jsonl", "7z", "tar", "tgz", "rar"}
COMPRESSIONS = {"gz", "gzip", "bz2", "xz", "zst", "zstd", "lz4", "snappy", "br", "brotli"}
FORMATS = "Parquet, Feather, CSV (plain, gz, bz2, xz, zst, lz4 or zip), DBN or NPZ"
MOST_EXPANSION = 200  # of a large zip. Real books expand 5 to 100 times, and deflate allows 1,032
LARGE_ZIP = 10**8  # bytes
MOST_FILES = 10_000


def open_tables(path: Path, settings: DataSettings) -> list[Table]:
    """In the order of their names. A LOBSTER pair is one table."""
    with reading(str(path), "market data"):
        files = [file for found in _matching(path) for file in _expanded(found)]
    if not files:
        raise BadInput(f"{path}: it holds no market data. Give {FORMATS}")
    if len(files) > MOST_FILES:
        raise BadInput(f"{path}: {len(files):,} files is over the limit of {MOST_FILES:,}. Narrow it with a pattern")
    tables: dict[str, Table] = {}
    for file in files:
        if pair := pair_of(file):
            tables[str(pair[1])] = tables.get(str(pair[1])) or LobsterTable(*pair, settings)
        else:
            tables[str(file)] = _open(file, settings)
    return list(tables.values())


def _matching(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    folder = next(parent for parent in path.parents if parent.exists())
    pattern = str(path.relative_to(folder))
    if not re.search(r"[*?\[]", pattern):
        raise BadInput(f"{path}: no such file or folder. [data] path is relative to the config")

    def shown(file: Path) -> bool:
        """The pattern may spell out a hidden folder's name."""
        folders = set(file.relative_to(folder).parent.parts) - set(path.parts)
        return not any(map(_hidden, (file, *map(Path, folders))))

    if not (found := sorted(filter(shown, folder.glob(pattern)))):
        raise BadInput(f"{path}: no file matches the pattern. [data] path is relative to the config")
    return found


def _expanded(file: File) -> list[File]:
    if isinstance(file, Path) and file.suffix.lower() == ".zip" and file.is_file():
        file = ZipPath(file)
        _refuse_expansion(file)
    if not file.is_dir():
        return [file]
    inside = sorted((entry for entry in file.iterdir() if not _hidden(entry)), key=str)
    return [found for entry in inside if entry.is_dir() or _kind(entry) in IN_FOLDERS for found in _expanded(entry)]


def _refuse_expansion(archive: ZipPath) -> None:
    """On the zip's directory, before anything is unpacked. No member is read past the size that it states there."""
    members = archive.root.infolist()
    packed, unpacked = sum(m.compress_size for m in members), sum(m.file_size for m in members)
    if unpacked > max(LARGE_ZIP, MOST_EXPANSION * packed):
        raise BadInput(
            f"{archive.root.filename}: it expands from {packed:,} to {unpacked:,} bytes, and the limit is "
            f"{MOST_EXPANSION} times. If it really is market data, unpack it"
        )


def _hidden(file: File) -> bool:
    """Editors, Spark, macOS and Databento leave such files beside the data."""
    return file.name.startswith((".", "_")) or file.name == "symbology.csv"


def _kind(file: File) -> str:
    """The last suffix that is no compression's: csv for a.csv.gz, and not for a.csv.bak."""
    suffixes = [suffix for suffix in file.name.lower().split(".")[1:] if suffix not in COMPRESSIONS]
    return suffixes[-1] if suffixes else ""


def _open(file: File, settings: DataSettings) -> Table:
    kind = _kind(file)
    if kind == "npz":
        return NpzTable(file, settings.memory_limit_gb)
    if kind in BINARY:
        return BINARY[kind](file)
    if kind in NOT_READ:
        raise BadInput(f"{file}: .{kind} files are not read. Unpack it or save it as {FORMATS}")
    return TextTable(file, settings, binance_columns if re.match(BINANCE.symbol_in_name, file.name) else None)
