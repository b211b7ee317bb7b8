"""A release knows its feature and rule code by what the functions depend on."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from sparsegate.exporter.config import parse_config
from sparsegate.exporter.user_sources import check_unchanged, digests, sources
from sparsegate.parity.errors import BadInput
from sparsegate.parity.user_code import load_callable

FILES = {
    "mine.py": '''"""Features and a model."""
import numpy as np
from torch import nn
from smoothing import smooth

SCALE, WIDTH = 2, 64
DEPTH = 3
LIMITS = {}
LIMITS["f"] = 5

class Net(nn.Module):
    def forward(self, x):
        return x.relu() * DEPTH

def make(book):
    """The features."""
    from shelf.clip import clip
    return clip(smooth(book) * SCALE, LIMITS["f"])  # scaled

def other(book):
    return book

def decide(outputs):
    return np.sign(outputs[:, 0])

if __name__ == "__main__":
    print(Net())
''',
    "smoothing.py": "ALPHA = 0.3\ndef smooth(x):\n    return x.ewm(alpha=ALPHA).mean()\ndef plot(x):\n    return 1\n",
    "shelf/clip.py": "from . import edge\ndef clip(x, limit):\n    return x.clip(edge.LOW, limit)\n",
    "shelf/edge.py": "LOW = -7\n",
}


def config(features="mine.py:make", rule="mine.py:decide"):
    data = {"function": features} if features else {"features": "f_*"}
    decision = {"function": rule} if rule else {"entry": 1}
    return parse_config({"model": {"input_shape": [1]}, "data": data, "decision": decision}, "config")


def write(folder, old="", new="", newline="\n", files=FILES):
    assert any(old in text for text in files.values())
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new), newline=newline)
    return folder


def release_of(folder, recorded=True):
    code = sources(config(), folder) if recorded else {}
    return SimpleNamespace(folder=Path("release"), manifest=SimpleNamespace(config=config().model_dump(), code=code))


def test_the_users_own_modules_are_recorded_by_relative_path(tmp_path):
    found = sources(config(), write(tmp_path / "here"))
    assert {name: file.source for name, file in found["features"].items()} == FILES
    assert list(found["rule"]) == ["mine.py"]
    assert sources(config(), write(tmp_path / "moved", newline="\r\n")) == found
    assert digests(sources(config(None, None), tmp_path)) == {}


@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        ("# scaled", "# twice as large", []),
        ("The features.", "Other words.", []),
        ("x.relu()", "x.tanh()", []),
        ("DEPTH = 3", "DEPTH = 4", []),
        ("print(Net())", "print(1)", []),
        ("return 1", "return 2", []),
        ("2, 64", "3, 64", ["features", "rule"]),
        ('["f"] = 5', '["f"] = 0', ["features", "rule"]),
        ("* SCALE", "/ SCALE", ["features"]),
        ("0.3", "0.2", ["features"]),
        ("-7", "-8", ["features"]),
        ("np.sign", "-np.sign", ["rule"]),
    ],
)
def test_a_digest_changes_with_the_code_that_may_run(tmp_path, old, new, kinds):
    before = digests(sources(config(), write(tmp_path / "before")))
    after = digests(sources(config(), write(tmp_path / "after", old, new)))
    assert [kind for kind in before if before[kind] != after[kind]] == kinds


@pytest.mark.parametrize(
    "text",
    [
        "def f(b):\n    return 1\ndef make(b):\n    return globals()['f'](b)\n",
        "ALL = []\ndef add(f):\n    ALL.append(f)\n@add\ndef f(b):\n    return 1\ndef make(b):\n    return ALL[0](b)\n",
    ],
)
def test_code_that_is_reached_without_its_name_counts(tmp_path, text):
    folders = [write(tmp_path / n, "return 1", f"return {n}", files={"mine.py": text}) for n in "12"]
    assert len({digests(sources(config(rule=None), folder))["features"] for folder in folders}) == 2


def test_a_function_in_a_package_is_followed_to_its_definition(tmp_path, monkeypatch):
    files = {"desk_lib/__init__.py": "from .book import make\n", "desk_lib/book.py": "import json\nmake = len\n"}
    monkeypatch.syspath_prepend(write(tmp_path / "site-packages", files=files))
    assert list(sources(config("desk_lib:make", None), tmp_path)["features"]) == list(files)


def test_an_edited_neighbour_runs_as_it_is_recorded(tmp_path):
    files = {"mine.py": "from factor import K\ndef make(book):\n    return K\n", "factor.py": "K = 1\n"}
    for folder, factor in (("a", 1), ("a", 20), ("b", 300), ("a", 20)):
        assert load_callable("mine.py:make", write(tmp_path / folder, "1", str(factor), files=files))(None) == factor


def test_changed_code_is_refused_by_name(tmp_path):
    release = release_of(write(tmp_path / "built"))
    check_unchanged(release, config(), write(tmp_path / "comment", "# scaled", ""))
    with pytest.raises(BadInput, match=r"^shelf/edge\.py: .*\[data\] function"):
        check_unchanged(release, config(), write(tmp_path / "edited", "-7", "-6"))
    for changed in (config("mine.py:other"), config(None), config(rule=None)):
        with pytest.raises(BadInput, match=r"function is .* was built with mine\.py"):
            check_unchanged(release, changed, tmp_path / "built")
    check_unchanged(release_of(tmp_path, recorded=False), config(), tmp_path / "edited")
