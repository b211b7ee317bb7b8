"""A user's mistake gets exit code 2 and a message that names it, and the current release stays."""

import numpy as np
import pandas as pd
import pytest
import torch


def edit_weights(change):
    def apply(project):
        weights = torch.load(project.checkpoint)
        change(weights)
        torch.save(weights, project.checkpoint)

    return apply


def edit_book(change):
    return lambda project: change(pd.read_parquet(project.book)).to_parquet(project.book)


def edit_config(old, new):
    return lambda project: project.config.write_text(project.config.read_text().replace(old, new))


def at_row_699(column, value):
    def change(book):
        book.loc[699, column] = value(book)
        return book

    return edit_book(change)


def own_model_on_simulated_data(project):
    (project.folder / "mine.py").write_text("from sparsegate.exporter.demo import DemoModel as Mine\n")
    edit_config("sparsegate.exporter.demo:DemoModel", "mine.py:Mine")(project)


FAULTS = {
    "truncated": (lambda p: p.checkpoint.write_bytes(p.checkpoint.read_bytes()[:9000]), ["ckpt.pt"]),
    "no checkpoint": (lambda p: p.checkpoint.unlink(), ["ckpt.pt"]),
    "missing key": (edit_weights(lambda w: w.pop("3.weight")), ["ckpt.pt", "3.weight"]),
    "extra key": (edit_weights(lambda w: w.update(spare=torch.ones(1))), ["ckpt.pt", "spare"]),
    "feature count": (edit_book(lambda b: b.drop(columns="f_007")), ["book.parquet", "31 features"]),
    "nan": (at_row_699("f_005", lambda _: np.nan), ["book.parquet", "f_005", "row 699"]),
    "time backwards": (at_row_699("ts", lambda b: b.ts[0]), ["book.parquet", "row 699"]),
    "too few rows": (edit_book(lambda b: b[29_960:30_040]), ["book.parquet", "too few rows"]),
    "no config": (lambda p: p.config.unlink(), ["ckpt.toml", "sparsegate init"]),
    "not toml": (lambda p: p.configure("[gate"), ["ckpt.toml", "line"]),
    "unknown key": (lambda p: p.configure("[gate]\nmin_agrement = 0.9"), ["ckpt.toml", "Did you mean 'min_agreement'"]),
    "unknown section": (lambda p: p.configure("[gates]"), ["ckpt.toml", "Did you mean 'gate'"]),
    "out of range": (lambda p: p.configure("[gate]\nmin_agreement = 95"), ["[gate] min_agreement", "95"]),
    "missing section": (edit_config("[decision]\npositions = [-1, 0, 1]", ""), ["[decision] is missing"]),
    "class count": (edit_config("[-1, 0, 1]", "[-1, 1]"), ["positions"]),
    "recipe": (edit_config('"2:4"', '"3:4"'), ["[build] recipe", "3:4"]),
    "target": (edit_config('recipe = "2:4"', 'optimize_for = { target = "tpu" }'), ["optimize_for", "tpu"]),
    "layer name under auto": (
        edit_config('recipe = "2:4"\n\n[compress]', '[compress]\nkeep_float = ["typo"]'),
        ["keep_float", "typo"],
    ),
    "simulated": (own_model_on_simulated_data, ["book.parquet", "simulated"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_input(project, fault):
    before, (spoil, words) = project.current, FAULTS[fault]
    spoil(project)
    ran = project.build()
    assert ran.code == 2, ran.text
    assert [word for word in words if word not in ran.text] == []
    assert "Traceback" not in ran.text
    assert project.current == before


def test_an_output_folder_that_is_a_file(project):
    ran = project.build("--out", project.book)
    assert ran.code == 2
    assert "book.parquet" in ran.text
