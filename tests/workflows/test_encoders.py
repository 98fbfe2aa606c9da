"""Choosing an encoder and its depth, and keeping to that choice."""

import json
import shutil

import numpy as np
import pytest
from making import PINK, PURPLE, cosines, image_file, read_csv

import histograph
from histograph import UsageError, options
from histograph.cli import main
from histograph.cohort.classes import find_classes
from histograph.cohort.patients import Identity, Patients
from histograph.features.reading import read_bag
from histograph.grading.encoder_choice import EncoderScore, cross_validate_head, draw_slides, recommend
from histograph.robustness.hardening import student

QUICK = {"model": "mean", "epochs": 1, "folds": 2}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    root = tmp_path_factory.mktemp("cohort")
    for n in range(12):
        image_file(root / "images" / f"{n}.png", n, colour=(PINK, PURPLE)[n % 2])
    rows = "".join(f"{n},p{n},{('benign', 'tumour')[n % 2]}\n" for n in range(12))
    (root / "labels.csv").write_text(f"id,patient_id,label\n{rows}")
    return root


def test_a_folder_and_what_joins_its_features_keep_its_encoder_whatever_the_default(
    cohort, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(options, "ENCODER", "no-such-encoder")
    folder, images = tmp_path / "f", cohort / "images"
    histograph.extract(images / "0.png", out=folder, encoder=f"{tiny}@2")
    before = (folder / "0.h5").read_bytes()
    again = histograph.extract([images / "0.png", images / "1.png"], out=folder)
    assert (again.unchanged, again.extracted, (folder / "0.h5").read_bytes()) == (["0"], ["1"], before)
    assert read_bag(folder / "1.h5").recipe == read_bag(folder / "0.h5").recipe
    assert histograph.index_add(tmp_path / "archive", [folder, images / "2.png"]).added == ["0", "1", "2"]
    assert histograph.extract(images / "0.png", out=folder, encoder=f"{tiny}@3").extracted == ["0"]


def test_one_stray_file_does_not_switch_a_folders_encoder(cohort, tiny, tmp_path, caplog):
    images = [cohort / "images" / f"{n}.png" for n in range(3)]
    histograph.extract(images[:2], out=tmp_path, encoder=f"{tiny}@2")
    assert "another encoder" not in caplog.text
    histograph.extract(images[2], out=tmp_path, encoder=f"{tiny}@3")
    assert f"another encoder: 2 of {tiny}@2" in caplog.text
    before = (tmp_path / "0.h5").read_bytes()
    with pytest.raises(UsageError, match=r"several encoders: 2 of .*@2, 1 of .*@3"):
        histograph.extract(images, out=tmp_path)
    assert (tmp_path / "0.h5").read_bytes() == before
    assert histograph.extract(images, out=tmp_path, encoder=f"{tiny}@2").extracted == ["2"]
    assert len(histograph.extract(images, out=tmp_path).unchanged) == 3


def test_a_model_follows_its_depth_when_the_encoder_moves_and_refuses_another(cohort, tiny, tmp_path):
    encoder, labels, image = shutil.copytree(tiny, tmp_path / "e"), cohort / "labels.csv", cohort / "images/0.png"
    histograph.extract(cohort / "images", out=tmp_path / "f", encoder=f"{encoder}@2")
    histograph.train(tmp_path / "f", labels=labels, out=tmp_path / "m", **QUICK)
    assert str(tmp_path) not in (tmp_path / "m/model.json").read_text()
    (expected,) = histograph.predict(tmp_path / "m", tmp_path / "f/0.h5", out=tmp_path / "a").predictions
    assert histograph.predict(tmp_path / "m", image, out=tmp_path / "b").predictions == [expected]
    moved = str(encoder.rename(tmp_path / "moved"))
    assert histograph.predict(tmp_path / "m", image, out=tmp_path / "c", encoder=moved).predictions == [expected]

    histograph.extract(image, out=tmp_path / "other", encoder=f"{moved}@2:mean")
    assert read_bag(tmp_path / "other/0.h5").recipe.width == read_bag(tmp_path / "f/0.h5").recipe.width
    (failure,) = histograph.predict(tmp_path / "m", tmp_path / "other", out=tmp_path / "d").failures
    assert "@2:mean" in failure.cause and "--encoder" in failure.remedy


def test_int8_is_calibrated_for_each_depth_on_its_own(cohort, tiny, tmp_path):
    image, folder = cohort / "images/0.png", tmp_path / "f"
    histograph.extract(image, out=folder, encoder=f"{tiny}@2", precision="int8")
    (first,) = folder.glob("*.calibration")
    with pytest.raises(histograph.InputError, match="was not made for"):
        histograph.extract(image, out=tmp_path / "g", encoder=f"{tiny}@3", calibration=first)
    histograph.extract(image, out=folder, encoder=f"{tiny}@1,3", precision="int8")
    histograph.extract(image, out=tmp_path / "exact", encoder=f"{tiny}@1,3", runtime="reference")
    quantised, exact = (read_bag(place / "0.h5") for place in (folder, tmp_path / "exact"))
    assert quantised.recipe.precision == "int8" and cosines(quantised.features, exact.features).min() > 0.98


def test_a_hardened_encoder_keeps_the_depth_that_it_started_from(cohort, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(student, "Progress", lambda seconds, real=student.Progress: real(0.05))
    call = {"encoder": f"{tiny}@2", "teacher": "none", "model": "mean", "runtime": "reference"}
    histograph.harden(cohort / "images", labels=cohort / "labels.csv", out=tmp_path / "m", **call)
    assert json.loads((tmp_path / "m/model.json").read_text())["recipe"]["readout"] == "2"
    assert b"layer3" not in next(tmp_path.glob("m/encoder-*/model.safetensors")).read_bytes()
    moved = (tmp_path / "m").rename(tmp_path / "moved")
    assert histograph.predict(moved, cohort / "images/0.png", out=tmp_path / "p", runtime="reference").predictions
    with pytest.raises(UsageError, match="is hardened"):
        histograph.compare_encoders(cohort / "images", labels=cohort / "labels.csv", encoder=str(moved))


def test_compare_prints_each_depth_and_recommends_a_name_that_extract_takes(cohort, tiny, tmp_path, capsys):
    images = shutil.copytree(cohort / "images", tmp_path / "images")
    (images / "3.png").write_text("broken")
    call = ["encoders", "compare", str(images), "--labels", str(cohort / "labels.csv"), "--encoder", tiny]
    assert main([*call, "--out", str(tmp_path / "depths.csv"), "--quiet"]) == 1
    printed, rows = capsys.readouterr(), {row["encoder"]: row for row in read_csv(tmp_path / "depths.csv")}
    assert "3.png" in printed.err and "on 11 slides" in printed.out and "over patients" in printed.out
    assert list(rows) == [tiny, *(f"{tiny}@{each}" for each in ("1", "2", "3", "2,3,4"))]
    assert all(float(row["auroc_low"]) < float(row["auroc"]) == 1 for row in rows.values())
    assert float(rows[f"{tiny}@1"]["hours"]) < float(rows[tiny]["hours"])
    assert f"Recommended: --encoder {tiny}@1," in printed.out
    with pytest.raises(UsageError, match="Raise --sample"):
        histograph.compare_encoders(images, labels=cohort / "labels.csv", encoder=tiny, sample=4)


def test_the_score_is_at_chance_when_features_tell_only_the_patient():
    rng, groups, classes, found = np.random.default_rng(0), np.arange(120) // 4, find_classes("ab"), []
    for seed in range(5):
        looks, labels = 3 * rng.normal(size=(30, 1, 16)), rng.permutation(np.arange(30) % 2)[groups]
        bags = list((looks[groups] + rng.normal(size=(120, 6, 16))).astype(np.float32))
        by_patient, by_slide = (Patients(each, np.ones(120, bool)) for each in (groups, np.arange(120)))
        found.append(
            [cross_validate_head(bags, [False] * 120, labels, p, classes, seed).auroc for p in (by_patient, by_slide)]
        )
    honest, leaking = np.mean(found, axis=0)
    assert 0.35 < honest < 0.65 and leaking > 0.95


def test_a_sample_is_spread_over_classes_and_patients():
    slides = [Identity(str(n), "many" if n < 80 else f"p{n}") for n in range(100)]
    drawn = sorted(map(int, draw_slides(slides, (np.arange(100) >= 95) * 1, 12, seed=0)))
    assert drawn[-5:] == [95, 96, 97, 98, 99] and len(drawn) == 12 and sum(n < 80 for n in drawn) <= 1


def test_speed_decides_only_among_encoders_that_are_as_good():
    def score(name, auroc, hours):
        return EncoderScore(name, auroc, 0, 1, 0, 1, 1, hours)

    assert recommend([score("best", 0.9, 3), score("tied", 0.897, 2), score("fastest", 0.88, 1)]).encoder == "tied"
