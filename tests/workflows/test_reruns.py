"""What a second run does to the results of the first."""

import json
import shutil
import time
from pathlib import Path
from urllib.request import Request, urlopen

import h5py
import numpy as np
import pytest
from making import PINK, PURPLE, graded_bags, read_csv, slide_file

import histograph
from histograph import InputError
from histograph.features.reading import read_bag
from histograph.storage import hash_file

QUICK = {"folds": 2, "epochs": 2}


def train(bags, out, **options):
    return histograph.train(bags, labels=bags / "labels.csv", out=out, **QUICK | options)


def hashes(folder, pattern="[!.]*"):
    return {path.name: hash_file(path) for path in folder.glob(pattern) if path.is_file()}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return [train(graded_bags(root / "bags"), root / str(seed), seed=seed).folder for seed in range(2)]


@pytest.fixture(scope="module")
def from_slides(tmp_path_factory, tiny):
    """Two models whose tiles differ."""
    root = tmp_path_factory.mktemp("slides")
    for n in range(6):
        slide_file(root / "slides" / f"{n}.tiff", n, colour=(PINK, PURPLE)[n % 2])
    for tile in (256, 128):
        features = histograph.extract(root / "slides", out=root / f"f{tile}", encoder=tiny, tile=tile).folder
        (features / "labels.csv").write_text("id,label\n" + "".join(f"{n},{n % 2}\n" for n in range(6)))
        train(features, root / f"m{tile}", model="mean")
    return root


def test_another_model_needs_overwrite_and_the_same_call_repeats(tmp_path):
    bags, out = graded_bags(tmp_path / "bags", 12), tmp_path / "m"
    train(bags, out)
    (out / "notes.txt").write_text("mine")
    first = hashes(out)
    train(bags, out)
    for other in ({"seed": 1}, {"epochs": 1}, {"without_benign": True}, {"encoder": "resnet50"}):
        with pytest.raises(InputError, match="--overwrite"):
            train(bags, out, **other)
    assert hashes(out) == first
    train(bags, out, seed=1, overwrite=True)
    assert len(hashes(out)) == len(first) and hashes(out).items() & first.items() == {("notes.txt", first["notes.txt"])}


def test_the_results_of_a_model_that_was_moved_away_are_kept(tmp_path):
    bags, out = graded_bags(tmp_path / "bags", 12), tmp_path / "m"
    first = hashes(train(bags, out).results)
    out.rename(tmp_path / "kept")
    (earlier,) = train(bags, out, seed=1).results.glob("earlier-*")
    assert hashes(earlier) == first != hashes(earlier.parent)


def test_grades_of_one_model_are_merged_and_anothers_refused(models, tmp_path):
    bags, out = graded_bags(tmp_path / "new", 4, prefix="n"), tmp_path / "p"
    histograph.predict(models[0], bags / "n02.h5", out=out), histograph.predict(models[0], bags / "n00.h5", out=out)
    assert [row["slide_id"] for row in read_csv(out / "predictions.csv")] == ["n00", "n02"]
    for model, options, message in (
        (models[1], {}, "another model"),
        (models[0], {"coverage": 0.8}, "coverage of 0.9"),
    ):
        with pytest.raises(InputError, match=message):
            histograph.predict(model, bags / "n01.h5", out=out, **options)
    histograph.predict(models[1], bags / "n01.h5", out=out, overwrite=True)
    assert [row["slide_id"] for row in read_csv(out / "predictions.csv")] == ["n01"]
    assert {path.stem for path in out.glob("[!.]*/[!.]*")} == {"n01"}


def test_a_changed_slide_outdates_its_report_and_the_evaluation(models, tmp_path):
    bags, out = graded_bags(tmp_path / "new", 6, prefix="n", seed=1), tmp_path / "p"
    shutil.copy(bags / "n00.h5", tmp_path / "unlabelled.h5")
    histograph.predict(models[0], [bags, tmp_path / "unlabelled.h5"], out=out)
    histograph.evaluate(models[0], bags, labels=bags / "labels.csv", out=out)
    assert [row["label"] for row in read_csv(out / "predictions.csv")] == [*"001122", ""]
    shutil.copy(bags / "n00.h5", bags / "n04.h5"), (bags / "n05.h5").write_text("damaged")
    histograph.predict(models[0], bags, out=out, heatmaps=False)
    rows = {row["slide_id"]: row for row in read_csv(out / "predictions.csv")}
    assert rows["n04"]["p_0"] == rows["n00"]["p_0"] and "n05" not in rows and "label" not in rows["n00"]
    assert not [*out.glob("*/n0[45].*"), *out.glob("metrics.json")] and (out / "slide-reports/n03.html").exists()


def test_another_slide_of_the_same_name_does_not_take_its_row(models, tmp_path):
    first, second = (graded_bags(tmp_path / str(seed), 1, seed=seed) for seed in (1, 2))
    histograph.predict(models[0], first, out=tmp_path / "p")
    before = hashes(tmp_path / "p")
    (failure,) = histograph.predict(models[0], second, out=tmp_path / "p").failures
    assert "another slide of the same name" in failure.cause and hashes(tmp_path / "p") == before


def test_predict_reads_the_users_features_and_never_changes_them(from_slides, tmp_path):
    mine = shutil.copytree(from_slides / "f256", tmp_path / "features")
    before = hashes(mine, "*")
    for model, made in (("m256", 0), ("m128", 6)):
        assert not histograph.predict(
            from_slides / model, from_slides / "slides", out=tmp_path, heatmaps=False, overwrite=True
        ).failures
        assert len(list(tmp_path.glob("features-*/*.h5"))) == made
    assert hashes(mine, "*") == before


def test_the_viewer_with_another_model_leaves_predicts_features_alone(from_slides, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    histograph.predict(from_slides / "m256", from_slides / "slides", out=tmp_path, heatmaps=False)
    before = hashes(tmp_path / "features")
    with histograph.viewer_running(
        slides=from_slides / "slides", model=from_slides / "m128", out=tmp_path, port=0
    ) as link:

        def states():
            return {row["state"] for row in json.load(urlopen(link.replace("/?", "/api/slides?")))["rows"]}

        assert states() == {"ungraded"}
        urlopen(Request(link.replace("/?", "/api/grading?"), method="POST"))
        while "grading" in states():
            time.sleep(0.05)
        assert states() == {"graded"}
    assert hashes(tmp_path / "features") == before


def test_features_follow_their_slide_and_no_other_takes_them(tmp_path, tiny, caplog):
    def extract(slide):
        return histograph.extract(slide, out=tmp_path / "f", encoder=tiny)

    extract(slide_file(tmp_path / "a/1.tiff"))
    features = read_bag(tmp_path / "f/1.h5").features
    (tmp_path / "a").rename(tmp_path / "b")
    assert "another slide of the same name" in extract(slide_file(tmp_path / "c/1.tiff", 1)).failures[0].cause
    assert extract(tmp_path / "b").unchanged == ["1"]
    assert read_bag(tmp_path / "f/1.h5").source.path == str(tmp_path / "b/1.tiff")
    assert extract(slide_file(tmp_path / "a/1.tiff", 2)).failures
    assert extract(slide_file(tmp_path / "b/1.tiff", 3)).extracted == ["1"]
    assert extract(slide_file(tmp_path / "b/1.tiff", 4)).extracted == ["1"]
    with h5py.File(tmp_path / "f/1.h5.outdated") as kept:
        assert np.array_equal(kept["features"], features) and "1.h5.outdated" in caplog.text


def test_a_feature_folder_without_receipts_is_still_brought_up_to_date(from_slides, tmp_path, tiny):
    folder = shutil.copytree(from_slides / "f256", tmp_path / "f", ignore=shutil.ignore_patterns(".histograph"))
    assert len(histograph.extract(from_slides / "slides", out=folder, encoder=tiny, tile=128).extracted) == 6


def test_overwriting_a_version_1_model_keeps_its_tables(tmp_path):
    model = shutil.copytree(Path(__file__).parents[1] / "stored/v1/model", tmp_path / "m")
    (model / "cross_validation.csv").write_text("edited")
    graded_bags(bags := tmp_path / "bags")
    histograph.train(bags, labels=bags / "labels.csv", out=model, overwrite=True, model="mean", epochs=1)
    assert [path.read_text() for path in tmp_path.rglob("earlier-*/*.csv")] == ["edited"]
    assert not (model / "cross_validation.csv").exists()
