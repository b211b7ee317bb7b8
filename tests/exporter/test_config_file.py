"""The config as a file."""

import pytest

from sparsegate.exporter.config import read_config
from sparsegate.parity.errors import BadInput

BARS = '[model]\ninput_shape = [3]\n[decision]\npositions = [-1, 0, 1]\n[data]\nfeatures = "f_*"\nprice = "close"\n'


def test_bars_need_a_fee(tmp_path):
    (tmp_path / "a.toml").write_text(BARS)
    with pytest.raises(BadInput, match=r"trades would be free.*\[costs\] fee"):
        read_config(tmp_path / "a.toml")
    (tmp_path / "a.toml").write_text(BARS + "[costs]\nfee_bps = 1\n")
    assert read_config(tmp_path / "a.toml").data.price == "close"


@pytest.mark.parametrize(
    ("content", "message"),
    [("#" * (10**7 + 1), "over the limit"), ("a = " + "[" * 5000, "not TOML")],
    ids=["long", "deep"],
)
def test_a_config_past_a_limit_is_bad_input(tmp_path, content, message):
    (tmp_path / "a.toml").write_text(content)
    with pytest.raises(BadInput, match=message):
        read_config(tmp_path / "a.toml")
