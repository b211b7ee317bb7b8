"""Link one position-independent object file, and blocks of read-only data, into a shared library.

That is a small part of a linker's work, because the code has no writable globals, calls only libc, and refers to itself
only by relative addresses. So a build needs no toolchain. Anything else in the object is an error.
"""

import struct
from collections.abc import Mapping
from typing import NamedTuple

X86_64, AARCH64 = 62, 183
PAGE = {X86_64: 1 << 12, AARCH64: 1 << 16}  # the largest that a kernel may use
GLOB_DAT = {X86_64: 6, AARCH64: 1025}
PROGBITS, SYMTAB, STRTAB, RELA, HASH, DYNAMIC, DYNSYM = 1, 2, 3, 4, 5, 6, 11
WRITE, ALLOC, EXECUTE = 1, 2, 4
GLOBAL_FUNCTION, FUNCTION = 0x12, 0x2
HEADER, SEGMENT, SECTION = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ"), struct.Struct("<IIQQQQIIQQ")
SYMBOL, RELOCATION = struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
STUB_BYTES, SEGMENTS = 16, 7
# Relocations. Those of ARM64 that take an address's low 12 bits give the shift that scales it.
PC32, PLT32, PREL32, PAGE21, JUMP26, CALL26 = 2, 4, 261, 275, 282, 283
LOW12 = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class SectionHeader(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int = 0
    info: int = 0
    alignment: int = 8
    entry_size: int = 0


NO_SECTION = SectionHeader(*[0] * 10)


class Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int


class _Object:
    """A relocatable file. Sections and symbols go by their numbers."""

    def __init__(self, content: bytes) -> None:
        _, _, self.machine, *_, table, _, _, _, _, _, count, _ = HEADER.unpack_from(content)
        self.sections = [SectionHeader(*SECTION.unpack_from(content, table + n * SECTION.size)) for n in range(count)]
        self.contents = [content[section.offset : section.offset + section.size] for section in self.sections]
        number = next(number for number, section in enumerate(self.sections) if section.kind == SYMTAB)
        self.symbols = [Symbol(*fields) for fields in SYMBOL.iter_unpack(self.contents[number])]
        self.strings = strings = self.contents[self.sections[number].link]
        self.names = [strings[symbol.name : strings.index(0, symbol.name)].decode() for symbol in self.symbols]
        if any(section.flags & WRITE and section.size for section in self.sections):
            raise NotImplementedError("the object file has writable data")


class _Library:
    """The file as it grows. Everything is loaded at its own offset."""

    def __init__(self, code: _Object, imports: list[int]) -> None:
        self.code, self.imports, self.page = code, imports, PAGE[code.machine]
        self.exports = [n for n, symbol in enumerate(code.symbols) if symbol.section and symbol.info == GLOBAL_FUNCTION]
        self.content, self.sections = bytearray(HEADER.size + SEGMENTS * SEGMENT.size), {"": NO_SECTION}
        self.starts: dict[int, int] = {}  # of the object's sections
        self.addresses: dict[int, int] = {}  # of its symbols

    def append(self, content: bytes | bytearray, alignment: int) -> int:
        self.content += bytes(-len(self.content) % alignment)
        self.content += content
        return len(self.content) - len(content)

    def close(self, name: str, start: int, kind: int, flags: int, **fields: int) -> SectionHeader:
        """Make a section of all that was appended from `start` on."""
        self.sections[name] = SectionHeader(
            0, kind, flags, start if flags else 0, start, len(self.content) - start, **fields
        )
        return self.sections[name]

    def add(self, name: str, content: bytes, kind: int, flags: int, **fields: int) -> SectionHeader:
        return self.close(name, self.append(content, 8), kind, flags, **fields)

    def gather(self, flags: int, alignment: int) -> int:
        """Append the object's sections of one kind."""
        start = self.append(b"", alignment)
        for number, section in enumerate(self.code.sections):
            if section.kind == PROGBITS and section.flags & (ALLOC | EXECUTE) == flags:
                self.starts[number] = self.append(self.code.contents[number], max(section.alignment, 1))
        return start

    def lay_out(self, data: Mapping[str, bytes | bytearray]) -> None:
        """Four stretches of pages: the loader's tables and the constants, the code, the imports, and the data."""
        imports, libc = len(self.imports), len(self.code.strings)
        count = 1 + imports + len(self.exports)
        chain = [1, count, count - 1, 0, *range(count - 1)]  # one bucket: there are few names
        names = self.add(".dynstr", self.code.strings + b"libc.so.6\0", STRTAB, ALLOC)
        symbols = self.add(".dynsym", bytes(count * SYMBOL.size), DYNSYM, ALLOC, link=1, info=1, entry_size=SYMBOL.size)
        hashes = self.add(".hash", struct.pack(f"<{len(chain)}I", *chain), HASH, ALLOC, link=2, entry_size=4)
        rela = self.add(".rela.dyn", bytes(imports * RELOCATION.size), RELA, ALLOC, link=2, entry_size=RELOCATION.size)
        self.close(".rodata", self.gather(ALLOC, 64), PROGBITS, ALLOC, alignment=64)

        start, stubs = self.gather(ALLOC | EXECUTE, self.page), self.append(bytes(imports * STUB_BYTES), STUB_BYTES)
        self.close(".text", start, PROGBITS, ALLOC | EXECUTE, alignment=64)

        # NEEDED, HASH, STRTAB, SYMTAB, RELA, RELASZ, RELAENT, STRSZ, SYMENT, and FLAGS with BIND_NOW.
        tags = [1, libc, 4, hashes.address, 5, names.address, 6, symbols.address, 7, rela.address, 8, rela.size]
        tags += [9, RELOCATION.size, 10, names.size, 11, SYMBOL.size, 30, 8, 0, 0]
        start = self.append(struct.pack(f"<{len(tags)}Q", *tags), self.page)
        self.close(".dynamic", start, DYNAMIC, ALLOC | WRITE, link=1, entry_size=16)
        self.add(".got", bytes(8 * imports + -(len(self.content) + 8 * imports) % self.page), PROGBITS, ALLOC | WRITE)

        start, blocks = len(self.content), {name: self.append(content, self.page) for name, content in data.items()}
        self.append(bytes(256), 64)  # kernels read whole vectors from the last values on
        self.close(".weights", start, PROGBITS, ALLOC, alignment=64)
        for number, (name, symbol) in enumerate(zip(self.code.names, self.code.symbols, strict=True)):
            self.addresses[number] = blocks.get(name, self.starts.get(symbol.section, 0) + symbol.value)
        self.addresses |= {number: stubs + place * STUB_BYTES for place, number in enumerate(self.imports)}

    def relocate(self) -> None:
        """All but the imports' entries in the GOT, which are left to the loader."""
        machine, got, rela = self.code.machine, self.sections[".got"].address, self.sections[".rela.dyn"].offset
        for n, symbol in enumerate(self.imports):
            _write_stub(self.content, machine, self.addresses[symbol], got + 8 * n)
            RELOCATION.pack_into(self.content, rela + n * RELOCATION.size, got + 8 * n, GLOB_DAT[machine], 1 + n, 0)
        for section, content in zip(self.code.sections, self.code.contents, strict=True):
            if section.kind == RELA and section.info in self.starts:
                for offset, kind, symbol, addend in RELOCATION.iter_unpack(content):
                    _relocate(self.content, kind, self.starts[section.info] + offset, self.addresses[symbol] + addend)

    def write_symbols(self) -> None:
        """Those that programs link to, and a table that also names the kernels, for profilers."""
        text, dynamic = list(self.sections).index(".text"), self.sections[".dynsym"]

        def table(numbers: list[int]) -> bytes:
            entries = [bytes(SYMBOL.size)]
            for number in numbers:
                name, info, _, defined, _, size = self.code.symbols[number]
                fields = (info, 0, text, self.addresses[number], size) if defined else (GLOBAL_FUNCTION, 0, 0, 0, 0)
                entries.append(SYMBOL.pack(name, *fields))
            return b"".join(entries)

        self.content[dynamic.offset : dynamic.offset + dynamic.size] = table(self.imports + self.exports)
        kernels = [number for number, symbol in enumerate(self.code.symbols) if symbol.info == FUNCTION]
        fields = {"link": len(self.sections) + 1, "info": 1 + len(kernels), "entry_size": SYMBOL.size}
        self.add(".symtab", table(kernels + self.exports), SYMTAB, 0, **fields)
        self.add(".strtab", self.code.strings, STRTAB, 0)

    def write_headers(self) -> None:
        sections, names = self.sections, "\0".join([*self.sections, ".shstrtab", ""]).encode()
        self.add(".shstrtab", names, STRTAB, 0)
        headers = (SECTION.pack(names.index(f"{name}\0".encode()), *own[1:]) for name, own in sections.items())
        table = self.append(b"".join(headers), 8)

        def segment(kind: int, flags: int, first: str, last: str, alignment: int = self.page) -> bytes:
            start, stop = sections[first].offset, sections[last].offset + sections[last].size
            return SEGMENT.pack(kind, flags, start, start, start, stop - start, stop - start, alignment)

        load, read, write, execute = 1, 4, 2, 1
        segments = [
            segment(load, read, "", ".rodata"),
            segment(load, read | execute, ".text", ".text"),
            segment(load, read | write, ".dynamic", ".got"),
            segment(load, read, ".weights", ".weights"),
            segment(2, read | write, ".dynamic", ".dynamic", 8),
            segment(0x6474E551, read | write, "", "", 16),  # GNU_STACK: the stack need not be executable
            segment(0x6474E552, read, ".dynamic", ".got", 1),  # GNU_RELRO: read-only once the imports are bound
        ]
        sizes = HEADER.size, SEGMENT.size, SEGMENTS, SECTION.size, len(sections), len(sections) - 1
        start = HEADER.pack(b"\x7fELF\2\1\1", 3, self.code.machine, 1, 0, HEADER.size, table, 0, *sizes)
        self.content[: HEADER.size + SEGMENTS * SEGMENT.size] = start + b"".join(segments)


def link(object_file: bytes, data: Mapping[str, bytes | bytearray]) -> bytearray:
    """`data` gives the content of some undefined symbols, each of which starts a page. The rest come from libc."""
    code = _Object(object_file)
    undefined = [number for number, symbol in enumerate(code.symbols) if number and not symbol.section]
    library = _Library(code, imports=[number for number in undefined if code.names[number] not in data])
    library.lay_out(data)
    library.relocate()
    library.write_symbols()
    library.write_headers()
    return library.content


def _write_stub(content: bytearray, machine: int, place: int, entry: int) -> None:
    """A jump to the address that the loader will store at `entry`."""
    if machine == X86_64:
        struct.pack_into("<2Bi", content, place, 0xFF, 0x25, entry - place - 6)
    else:
        struct.pack_into("<3I", content, place, 0x90000010, 0xF9400210, 0xD61F0200)  # adrp x16; ldr x16; br x16
        _relocate(content, PAGE21, place, entry)
        _relocate(content, 286, place + 4, entry)


def _relocate(content: bytearray, kind: int, place: int, target: int) -> None:
    if kind in (PC32, PLT32, PREL32):
        struct.pack_into("<i", content, place, target - place)
        return
    if kind == PAGE21:
        pages = (target >> 12) - (place >> 12)
        bits = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in (JUMP26, CALL26):
        bits = target - place >> 2 & 0x3FFFFFF
    elif kind in LOW12:
        bits = (target & 0xFFF) >> LOW12[kind] << 10
    else:
        raise NotImplementedError(f"the object file has a relocation of type {kind}")
    struct.pack_into("<I", content, place, struct.unpack_from("<I", content, place)[0] | bits)
