"""Databento's binary files, which its own library turns into the text that it would have delivered."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from sparsegate.parity.data.settings import DataSettings
from sparsegate.parity.data.table import File
from sparsegate.parity.data.text import TextTable
from sparsegate.parity.errors import BadInput

CHUNK_BYTES = 1 << 18


class DbnTable(TextTable):
    kind = "DBN"

    def __init__(self, file: File) -> None:
        super().__init__(file, DataSettings(features="*", separator=",", decimal=".", header_line=1))
        self.rows, self.hint = 0, ""

    def place(self, row: int, column: str | None = None) -> str:
        return super(TextTable, self).place(row, column)

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        try:
            import databento_dbn as dbn
        except ModuleNotFoundError:
            raise BadInput(f"{self.name}: DBN files need Databento's library. Install sparsegate[databento]") from None
        with super()._bytes() as records:
            try:
                yield io.BufferedReader(_Transcoded(records))
            except dbn.DBNError as error:
                raise ValueError(error) from None


class _Transcoded(io.RawIOBase):
    def __init__(self, records: IO[bytes]) -> None:
        import databento_dbn as dbn

        self.records, self.text, self.pending = records, io.BytesIO(), memoryview(b"")
        self.transcoder = dbn.Transcoder(
            self.text, dbn.Encoding("csv"), dbn.Compression("none"), pretty_px=False, pretty_ts=False, map_symbols=True
        )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.pending:
            if not (chunk := self.records.read(CHUNK_BYTES)):
                if self.transcoder.buffer():
                    raise EOFError("it ends within a record")
                return 0
            self.transcoder.write(chunk)
            self.transcoder.flush()
            self.pending = memoryview(self.text.getvalue())
            self.text.seek(0)
            self.text.truncate()
        count = min(len(buffer), len(self.pending))
        buffer[:count], self.pending = self.pending[:count], self.pending[count:]
        return count
