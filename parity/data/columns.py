"""Find the columns that the config names. No order is guessed."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from sparsegate.parity.data.table import Table
from sparsegate.parity.errors import BadInput

LOOKS_AHEAD = re.compile(r"(?<![a-z])(labels?|targets?|future|fwd|forward)(?![a-z])|^y(_.*)?$")


def folded(name: str) -> str:
    """Letter case never matters in a name, and a space stands for an underscore."""
    return "_".join(name.casefold().split())


def listed(names: Sequence[str], most: int = 12) -> str:
    shown = names if len(names) <= most else [*names[: most - 2], "...", names[-1]]
    return ", ".join(repr(name[:40])[1:-1] for name in shown)


def numeric_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts f_2 before f_10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", folded(name))]


def lookup(table: Table, name: str) -> str | None:
    found = [c for c in table.columns if c == name] or [c for c in table.columns if folded(c) == folded(name)]
    if len(found) > 1:
        raise BadInput(f"{table.name}: {len(found)} columns are named '{name}'. Rename all but one")
    return found[0] if found else None


def find(table: Table, name: str, key: str) -> str:
    column = lookup(table, name) or (None if lookup(table, f"{name}[1]") else lookup(table, f"{name}[0]"))
    if column is None:
        close = get_close_matches(name, table.columns, n=1)
        raise missing(table, f"no column '{name}' ([data] {key})." + (f" Did you mean '{close[0]}'?" if close else ""))
    return column


def missing(table: Table, problem: str) -> BadInput:
    return BadInput(f"{table.name}: {problem} Its columns are: {listed(table.columns)}. {table.hint}".strip())


def select(
    table: Table, wanted: str | Sequence[str], key: str, order: str | None, taken: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """The columns that names and patterns give, and notes on their order.

    `taken` maps the columns that have another role to that role. No pattern may catch one.
    """
    columns, notes = [], []
    for entry in [wanted] if isinstance(wanted, str) else wanted:
        if lookup(table, entry) is None and (matches := matching(table, entry)):
            _refuse_leaks(table, entry, key, matches, taken)
            matches = _ordered(table, entry, key, matches, order)
            if order is None and _misordered(sorted(matches)) and not matches[0].endswith("]"):
                notes.append(
                    f"[data] {key} = '{entry}' takes the file's order: {listed(matches)}. If the model was trained "
                    f'on the sorted names ({listed(sorted(matches), 5)}), set feature_order = "alphabetical".'
                )
            columns += [find(table, match, key) for match in matches]
        else:
            columns.append(find(table, entry, key))
            if taken.get(columns[-1]) in ("label", "recorded"):
                raise BadInput(f"{table.name}: '{columns[-1]}' is in [data] {key} and in {taken[columns[-1]]}")
    return columns, notes


def matching(table: Table, pattern: str) -> list[str]:
    """As a shell pattern, then with its brackets as they stand in `asks[*].price`, then as a matrix's name."""
    literal = folded(pattern).replace("[", "[[]")
    for reading in (folded(pattern), literal, f"{literal}[[]*]"):
        if found := [column for column in table.columns if column and fnmatchcase(folded(column), reading)]:
            return found
    return []


def _refuse_leaks(table: Table, pattern: str, key: str, matches: list[str], taken: Mapping[str, str]) -> None:
    for column in matches:
        if column in taken or (key == "features" and LOOKS_AHEAD.search(folded(column))):
            what = f"is the {taken[column]} column" if column in taken else "is named like a label"
            raise BadInput(
                f"{table.name}: [data] {key} = '{pattern}' also catches '{column}', which {what}. "
                "Narrow the pattern, or list the columns by name"
            )


def _ordered(table: Table, pattern: str, key: str, matches: list[str], order: str | None) -> list[str]:
    if order in ("numeric", "alphabetical"):
        return sorted(matches, key=numeric_order) if order == "numeric" else sorted(matches)
    if order is None and (pair := _misordered(matches)):
        raise BadInput(
            f"{table.name}: [data] {key} = '{pattern}' finds '{pair[0]}' before '{pair[1]}', so the model's order is "
            'unclear. Set feature_order = "file" (as they stand), "numeric" (f_1, f_2, f_10) or "alphabetical" '
            "(f_1, f_10, f_2), or list the columns"
        )
    return matches


def _misordered(names: Sequence[str]) -> tuple[str, str] | None:
    """Two names that differ only in their numbers and do not count upwards."""
    families: dict[str, list[str]] = defaultdict(list)
    for name in names:
        family = families[re.sub(r"\d+", "#", folded(name))]
        if family and numeric_order(name) < numeric_order(family[-1]):
            return family[-1], name
        family.append(name)
    return None
