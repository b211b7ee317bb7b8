"""What users' files hold reaches the terminal only as text."""

import json

import pytest
from rich.table import Table

from sparsegate.exporter.cli.terminal import console, errors, say, say_json


@pytest.mark.parametrize("control", ["\x1b", "\x9b", "\x00", "\x7f", "\u202e", "\udc80"], ids=ascii)
def test_control_characters_are_not_printed(capsys, control):
    name = f"é{control}[2J"
    table = Table("symbol", title=name)
    table.add_row(name)
    say(name)
    console.print(table)
    errors.print(name, soft_wrap=True)
    printed = "".join(capsys.readouterr())
    assert control not in printed
    assert printed.count("é?[2J") == 4
    say_json(json.dumps({"symbol": name}, ensure_ascii=False, indent=2))
    printed = capsys.readouterr().out
    assert control not in printed
    assert json.loads(printed) == {"symbol": name}
