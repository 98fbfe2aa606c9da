"""Files as each released format wrote them, from synthetic images and a random encoder. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
from making import read_csv

import histograph

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("released", sorted(STORED.glob("v*")), ids=lambda path: path.name)
def test_stored_features_models_and_archives_give_the_answers_that_they_gave(released, tmp_path):
    folder = shutil.copytree(released, tmp_path / "stored")
    expected = json.loads((folder / "expected.json").read_text())
    (prediction,) = histograph.predict(folder / "model", folder / "0.h5", out=tmp_path / "p").predictions
    assert prediction.probabilities == pytest.approx(expected["probabilities"], abs=1e-3)
    assert [float(row["heat"]) for row in read_csv(tmp_path / "p/tiles/0.csv")] == pytest.approx(
        expected["heat"], abs=1e-3
    )
    (answer,) = histograph.search(folder / "archive", folder / "0.h5").answers
    assert {hit.id: hit.distance for hit in answer.hits} == pytest.approx(expected["hits"], abs=1e-3)
    assert histograph.index_add(folder / "archive", folder / "0.h5").added == ["0"]


@pytest.mark.parametrize("released", sorted(STORED.glob("defences-*")), ids=lambda path: path.name)
def test_a_stored_seal_and_hardened_model_give_the_answers_that_they_gave(released, tmp_path):
    sealed, call = released / "sealed", {"out": tmp_path, "key": released / "key.pub", "runtime": "reference"}
    (prediction,) = histograph.predict(sealed / "model", sealed / "12.png", **call).predictions
    for name, expected in json.loads((released / "expected.json").read_text()).items():
        assert getattr(prediction, name) == pytest.approx(expected, abs=1e-2)
