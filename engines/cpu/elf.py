"""Link one position-independent object file, and blocks of read-only data, into a shared library.

That is a small part of a linker's work, because the code has no writable globals, calls only libc, and refers to itself
only by relative addresses. So a build needs no toolchain. Anything else in the object is an error.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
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


class Section(NamedTuple):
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


class Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int


@dataclass
class _Image:
    """The file as it grows. Everything is loaded at its own offset."""

    content: bytearray
    sections: dict[str, Section]

    def append(self, content: bytes | bytearray, alignment: int) -> int:
        self.content += bytes(-len(self.content) % alignment)
        self.content += content
        return len(self.content) - len(content)

    def close(self, name: str, start: int, kind: int, flags: int, **fields: int) -> Section:
        """Make a section of all that was appended from `start` on."""
        self.sections[name] = Section(0, kind, flags, start if flags else 0, start, len(self.content) - start, **fields)
        return self.sections[name]

    def add(self, name: str, content: bytes, kind: int, flags: int, **fields: int) -> Section:
        return self.close(name, self.append(content, 8), kind, flags, **fields)

    def number(self, name: str) -> int:
        return list(self.sections).index(name)


def link(object_file: bytes, data: Mapping[str, bytes | bytearray]) -> bytearray:
    """`data` gives the content of some undefined symbols, each of which starts a page. The rest come from libc."""
    _, _, machine, *_, table, _, _, _, _, _, count, _ = HEADER.unpack_from(object_file)
    given = [Section(*SECTION.unpack_from(object_file, table + n * SECTION.size)) for n in range(count)]
    contents = [object_file[section.offset : section.offset + section.size] for section in given]
    symbol_table = next(number for number, section in enumerate(given) if section.kind == SYMTAB)
    symbols = [Symbol(*fields) for fields in SYMBOL.iter_unpack(contents[symbol_table])]
    strings, page = contents[given[symbol_table].link], PAGE[machine]
    names = [strings[symbol.name : strings.index(0, symbol.name)].decode() for symbol in symbols]
    imports = [n for n, symbol in enumerate(symbols) if n and not symbol.section and names[n] not in data]
    exports = [n for n, symbol in enumerate(symbols) if symbol.section and symbol.info == GLOBAL_FUNCTION]
    if any(section.flags & WRITE and section.size for section in given):
        raise NotImplementedError("the object file has writable data")

    image = _Image(bytearray(HEADER.size + SEGMENTS * SEGMENT.size), {"": Section(0, 0, 0, 0, 0, 0, alignment=0)})
    starts: dict[int, int] = {}

    def gather(flags: int, alignment: int) -> int:
        start = image.append(b"", alignment)
        for number, section in enumerate(given):
            if section.kind == PROGBITS and section.flags & (ALLOC | EXECUTE) == flags:
                starts[number] = image.append(contents[number], max(section.alignment, 1))
        return start

    dynamic_count, libc = 1 + len(imports) + len(exports), len(strings)
    dynstr = image.add(".dynstr", strings + b"libc.so.6\0", STRTAB, ALLOC)
    dynsym = image.add(
        ".dynsym", bytes(dynamic_count * SYMBOL.size), DYNSYM, ALLOC, link=1, info=1, entry_size=SYMBOL.size
    )
    chain = [1, dynamic_count, dynamic_count - 1, 0, *range(dynamic_count - 1)]  # one bucket: there are few names
    hashes = image.add(".hash", struct.pack(f"<{len(chain)}I", *chain), HASH, ALLOC, link=2, entry_size=4)
    rela = image.add(
        ".rela.dyn", bytes(len(imports) * RELOCATION.size), RELA, ALLOC, link=2, entry_size=RELOCATION.size
    )
    rodata = image.close(".rodata", gather(ALLOC, 64), PROGBITS, ALLOC, alignment=64)
    start, stubs = gather(ALLOC | EXECUTE, page), image.append(bytes(len(imports) * STUB_BYTES), STUB_BYTES)
    text = image.close(".text", start, PROGBITS, ALLOC | EXECUTE, alignment=64)

    # NEEDED, HASH, STRTAB, SYMTAB, RELA, RELASZ, RELAENT, STRSZ, SYMENT, and FLAGS with BIND_NOW.
    tags = (1, libc), (4, hashes.address), (5, dynstr.address), (6, dynsym.address), (7, rela.address), (8, rela.size)
    entries = [*tags, (9, RELOCATION.size), (10, dynstr.size), (11, SYMBOL.size), (30, 8), (0, 0)]
    start = image.append(b"".join(struct.pack("<2Q", *entry) for entry in entries), page)
    dynamic = image.close(".dynamic", start, DYNAMIC, ALLOC | WRITE, link=1, entry_size=16)
    got = image.add(
        ".got", bytes(8 * len(imports) + -(len(image.content) + 8 * len(imports)) % page), PROGBITS, ALLOC | WRITE
    )
    start, blocks = len(image.content), {name: image.append(content, page) for name, content in data.items()}
    image.append(bytes(256), 64)  # kernels read whole vectors from the last values on
    weights = image.close(".weights", start, PROGBITS, ALLOC, alignment=64)

    addresses = [
        starts.get(symbol.section, 0) + symbol.value + blocks.get(name, 0)
        for name, symbol in zip(names, symbols, strict=True)
    ]
    for place, number in enumerate(imports):
        addresses[number], entry = stubs + place * STUB_BYTES, got.address + 8 * place
        _write_stub(image.content, machine, addresses[number], entry)
        RELOCATION.pack_into(
            image.content, rela.offset + place * RELOCATION.size, entry, GLOB_DAT[machine], 1 + place, 0
        )
    for number, section in enumerate(given):
        if section.kind == RELA and section.info in starts:
            for offset, kind, symbol, addend in RELOCATION.iter_unpack(contents[number]):
                _relocate(image.content, kind, starts[section.info] + offset, addresses[symbol] + addend)

    def linked(number: int) -> bytes:
        symbol = symbols[number]
        if not symbol.section:
            return SYMBOL.pack(symbol.name, GLOBAL_FUNCTION, 0, 0, 0, 0)
        return SYMBOL.pack(symbol.name, symbol.info, 0, image.number(".text"), addresses[number], symbol.size)

    image.content[dynsym.offset + SYMBOL.size : dynsym.offset + dynsym.size] = b"".join(map(linked, imports + exports))
    kernels = [number for number, symbol in enumerate(symbols) if symbol.info == FUNCTION]  # named for profilers
    named = bytes(SYMBOL.size) + b"".join(map(linked, kernels + exports))
    image.add(".symtab", named, SYMTAB, 0, link=len(image.sections) + 1, info=1 + len(kernels), entry_size=SYMBOL.size)
    image.add(".strtab", strings, STRTAB, 0)
    section_names = "\0".join([*image.sections, ".shstrtab", ""]).encode()
    image.add(".shstrtab", section_names, STRTAB, 0)
    headers = (
        SECTION.pack(section_names.index(f"{name}\0".encode()), *section[1:])
        for name, section in image.sections.items()
    )
    table = image.append(b"".join(headers), 8)

    def segment(kind: int, flags: int, start: int, last: Section, alignment: int = page) -> bytes:
        size = last.offset + last.size - start
        return SEGMENT.pack(kind, flags, start, start, start, size, size, alignment)

    load, read, write, execute = 1, 4, 2, 1
    segments = [
        segment(load, read, 0, rodata),
        segment(load, read | execute, text.offset, text),
        segment(load, read | write, dynamic.offset, got),
        segment(load, read, weights.offset, weights),
        segment(2, read | write, dynamic.offset, dynamic, 8),
        segment(0x6474E551, read | write, 0, image.sections[""], 16),  # GNU_STACK: the stack need not be executable
        segment(0x6474E552, read, dynamic.offset, got, 1),  # GNU_RELRO: read-only once the imports are bound
    ]
    sizes = HEADER.size, SEGMENT.size, SEGMENTS, SECTION.size, len(image.sections), len(image.sections) - 1
    header = HEADER.pack(b"\x7fELF\2\1\1", 3, machine, 1, 0, HEADER.size, table, 0, *sizes) + b"".join(segments)
    image.content[: len(header)] = header
    return image.content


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
