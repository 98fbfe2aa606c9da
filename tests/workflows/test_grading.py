import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from making import PINK, PURPLE, graded_bags, image_file, read_csv, slide_file
from PIL import Image
from sklearn.metrics import roc_auc_score

import histograph
from histograph import HistographError, InputError, UsageError
from histograph.grading import fitting, optimisation

QUICK = {"folds": 2, "epochs": 3}


def train(folder, out, **options):
    return histograph.train(folder, labels=folder / "labels.csv", out=out, **QUICK | options)


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    return graded_bags(tmp_path_factory.mktemp("bags"))


@pytest.fixture(scope="module")
def model(bags, tmp_path_factory):
    return train(bags, tmp_path_factory.mktemp("model"), folds=3).folder


def test_training_learns_splits_by_patient_and_records_it(model):
    metrics, rows = (
        json.loads((model / "metrics.json").read_text()),
        read_csv(model.with_name(f"{model.name}-results") / "cross_validation.csv"),
    )
    assert metrics["accuracy"] == np.mean([row["label"] == row["prediction"] for row in rows]) > 0.9
    assert (metrics["kappa_weighting"], metrics["patients"], metrics["split"]["by"]) == ("quadratic", 18, "patient")
    assert len({(row["patient"], row["fold"]) for row in rows}) == 18
    assert json.loads((model / "model.json").read_text())["classes"]["benign"] == ["0"]


@pytest.mark.parametrize(
    "options",
    [*({"model": name} for name in ("chebnet", "gat", "vit", "abmil", "mean")), {"summary_head": False}],
    ids=str,
)
def test_every_network_learns_without_the_summary_head(tmp_path, options):
    bags = graded_bags(tmp_path / "bags", 72)
    assert train(bags, tmp_path, epochs=10, **options).metrics.auroc > 0.85
    assert len(histograph.predict(tmp_path, bags / "s00.h5", out=tmp_path / "p").predictions) == 1


def test_a_cohort_too_large_for_the_summary_head_still_learns(bags, tmp_path, monkeypatch):
    sizes, real = [], fitting.fit_summary_head
    monkeypatch.setattr(fitting, "_MOST_SUMMARISED", 12)
    monkeypatch.setattr(fitting, "fit_summary_head", lambda rows, *more: sizes.append(len(rows)) or real(rows, *more))
    assert train(bags, tmp_path).metrics.auroc > 0.85
    assert sizes == [12, 12]


def test_a_test_folds_labels_do_not_reach_its_model(bags, tmp_path, monkeypatch):
    monkeypatch.setattr("histograph.grading.folds.assign_folds", lambda labels, *_: np.arange(len(labels)) // 18)
    header, *rows = (bags / "labels.csv").read_text().splitlines()
    (tmp_path / "changed.csv").write_text("\n".join([header, *(row[:-1] + "1" for row in rows[:18]), *rows[18:]]))
    train(bags, tmp_path / "a")
    histograph.train(bags, labels=tmp_path / "changed.csv", out=tmp_path / "b", **QUICK)
    a, b = ([row["p_1"] for row in read_csv(tmp_path / f"{name}-results/cross_validation.csv")] for name in "ab")
    assert a[:18] == b[:18]
    assert a[18:] != b[18:]


def test_a_seed_repeats_exactly_even_across_an_interruption(bags, tmp_path, monkeypatch):
    train(bags, tmp_path / "whole")
    train(bags, tmp_path / "other", seed=1)
    epochs, run_epoch = [], optimisation.Trainer._epoch

    def interrupt_the_fifth(self, epoch):
        epochs.append(epoch)
        if len(epochs) == 5:
            raise KeyboardInterrupt
        return run_epoch(self, epoch)

    monkeypatch.setattr(optimisation, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(optimisation.Trainer, "_epoch", interrupt_the_fifth)
    with pytest.raises(KeyboardInterrupt):
        train(bags, tmp_path / "resumed")
    assert not (tmp_path / "resumed" / "model.json").exists()
    train(bags, tmp_path / "resumed")
    assert epochs == [0, 1, 2, 0, 1, 1, 2]
    whole, resumed, other = (
        json.loads((tmp_path / name / "model.json").read_text()) for name in ("whole", "resumed", "other")
    )
    assert whole == resumed
    assert whole["weights_sha256"] != other["weights_sha256"]


def test_training_stops_early_when_validation_stops_improving(bags, tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "noise.csv").write_text(
        "slide_id,label\n" + "".join(f"s{n:02},{rng.choice(['x', 'y'])}\n" for n in range(36))
    )
    histograph.train(bags, labels=tmp_path / "noise.csv", out=tmp_path, folds=2, model="abmil")
    for curve in json.loads((tmp_path / "curves.json").read_text()):
        assert len(curve["validation"]) == np.argmin(curve["validation"]) + 11


def test_a_site_that_gives_the_grade_away_is_exposed(bags, tmp_path):
    rows = read_csv(bags / "labels.csv")
    lines = [f"{row['slide_id']},{row['patient_id']},{row['isup_grade']},centre {row['isup_grade']}" for row in rows]
    (tmp_path / "sites.csv").write_text("\n".join(["slide_id,patient_id,isup,site", *lines]))
    result = histograph.train(bags, labels=tmp_path / "sites.csv", out=tmp_path, site_column="site", **QUICK)
    assert result.sites.site_only.accuracy == 1
    assert result.sites.leave_one_site_out.accuracy < 0.4 < result.metrics.accuracy
    assert [each.slides for each in result.sites.by_site.values()] == [12, 12, 12]
    assert train(bags, tmp_path, site_column="site").sites.site_only.accuracy < 0.5


def test_predictions_keep_the_labels_spelling_and_are_not_formulas(tmp_path):
    bags = graded_bags(tmp_path / "bags", 24, ("Normal", "=cmd", "In Situ"))
    assert not train(bags, tmp_path / "m").classes.ordered
    histograph.predict(tmp_path / "m", bags, out=tmp_path / "p", heatmaps=False)
    rows = read_csv(tmp_path / "p" / "predictions.csv")
    assert list(rows[0])[:5] == ["slide_id", "prediction", "p_=cmd", "p_In Situ", "p_Normal"]
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert [row["prediction"] for row in rows[:6:2]] == ["Normal", "'=cmd", "In Situ"]
    assert sum(map(float, list(rows[0].values())[2:5])) == pytest.approx(1)


def test_benign_slides_can_be_left_out(bags, tmp_path):
    assert train(bags, tmp_path, without_benign=True).classes.names == ("1", "2")


def test_heat_and_influence_lie_on_the_tumour(model, tmp_path):
    histograph.predict(model, graded_bags(tmp_path / "new", 6, prefix="n", seed=1), out=tmp_path / "p")
    tiles = [
        (n > 1 and i < 4, row) for n in range(6) for i, row in enumerate(read_csv(tmp_path / f"p/tiles/n0{n}.csv"))
    ]
    tumour = [is_tumour for is_tumour, _ in tiles]
    assert roc_auc_score(tumour, [float(row["heat"]) for _, row in tiles]) > 0.98
    assert np.mean([float(row["influence"]) for is_tumour, row in tiles if is_tumour]) > 0


def test_evaluate_does_not_count_what_the_model_was_trained_on(bags, model, tmp_path):
    new = graded_bags(tmp_path / "new", 8, prefix="n", seed=1)
    shutil.copy(bags / "s00.h5", new), shutil.copy(bags / "s02.h5", new / "renamed.h5")
    text = (new / "labels.csv").read_text().replace("np3", "SP3")
    (new / "labels.csv").write_text(text + "\ns00,x,A,0\nrenamed,y,A,1")
    result = histograph.evaluate(model, new, labels=new / "labels.csv", out=tmp_path / "e", site_column="site")
    assert (result.metrics.slides, result.metrics.accuracy, list(result.by_site)) == (6, 1, ["A"])
    assert [failure.cause.split()[-1] for failure in result.failures] == ["SP3", "SP3", "id", "name"]
    with pytest.raises(HistographError, match="None of the 36"):
        histograph.evaluate(model, bags, labels=bags / "labels.csv", out=tmp_path / "e")
    with pytest.raises(InputError, match="overwritten"):
        histograph.evaluate(model, new, labels=new / "labels.csv", out=model)


def test_bad_inputs_to_training(bags, tmp_path):
    mine = shutil.copytree(bags, tmp_path / "bags")
    (mine / "s00.h5").write_bytes(b"cut short")
    result = train(mine, tmp_path / "m")
    assert (result.metrics.slides, len(result.failures)) == (35, 1)
    with pytest.raises(UsageError, match="too few"):
        train(mine, tmp_path / "m", folds=19)
    with h5py.File(mine / "s00.h5", "w") as file:
        file["features"] = np.ones((3, 5))
    with pytest.raises(InputError, match=r"s00\.h5.*width 5, not 12"):
        train(mine, tmp_path / "m")


def test_a_damaged_or_newer_model_is_refused(model, bags, tmp_path):
    copy = shutil.copytree(model, tmp_path / "m")
    weights = next(copy.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    with pytest.raises(InputError, match="damaged"):
        histograph.predict(copy, bags, out=tmp_path / "p")
    (copy / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer"):
        histograph.predict(copy, bags, out=tmp_path / "p")


def test_from_slides_to_grades_and_heatmaps(tmp_path, tiny):
    for number in range(10):
        slide_file(tmp_path / "in" / f"{number}.tiff", number, colour=(PINK, PURPLE)[number % 2])
    histograph.extract(tmp_path / "in", out=tmp_path / "f", encoder=tiny, mpp=0.5, tile=160)
    (tmp_path / "f/labels.csv").write_text(
        "slide_id,label\n" + "".join(f"{n},{('benign', 'tumour')[n % 2]}\n" for n in range(10))
    )
    train(tmp_path / "f", tmp_path / "m")
    inputs = [
        slide_file(tmp_path / "new.tiff", 77, colour=PURPLE),
        tmp_path / "in/0.tiff",
        image_file(tmp_path / "field.png"),
    ]
    raw = histograph.predict(tmp_path / "m", inputs, out=tmp_path / "p")
    stored = histograph.predict(tmp_path / "m", tmp_path / "f", out=tmp_path / "q", heatmaps=False)
    assert [each.prediction for each in raw.predictions] == ["benign", "tumour"]
    assert raw.predictions[0] == stored.predictions[0]
    assert "scale unknown" in raw.failures[0].cause and "--slide-mpp" in raw.failures[0].remedy
    assert not stored.failures
    _, green, blue = np.asarray(Image.open(tmp_path / "p/heatmaps/new.png"))[76 + 240, 20 + 640 + 20 + 320].tolist()
    assert green > blue + 60  # the tumour is at the yellow end of the colour map


HUGE = """
import sys, histograph
folder = sys.argv[1]
histograph.train(folder, labels=folder + "/labels.csv", out=folder + "/m", folds=2, epochs=1)
inputs = [f"{folder}/{name}" for name in ("s00.h5", "s01.h5", "loose.npy")]
result = histograph.predict(folder + "/m", inputs, out=folder + "/p")
print(len(result.predictions), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_bags_of_one_tile_and_of_100_000(tmp_path):
    graded_bags(tmp_path, 12)
    rng = np.random.default_rng(0)
    for name, tiles in (("s00.h5", 100_000), ("s01.h5", 1)):
        with h5py.File(tmp_path / name, "w") as file:
            file["features"], file["coords"] = (
                rng.normal(size=(tiles, 12)),
                np.stack(np.divmod(np.arange(tiles), 300), 1),
            )
    np.save(tmp_path / "loose.npy", rng.normal(size=(100_000, 12)))
    graded, peak_kilobytes = map(int, subprocess.check_output([sys.executable, "-c", HUGE, tmp_path]).split())
    assert graded == 3
    assert peak_kilobytes < 4 << 20  # one dense matrix would take 40 GB


def test_one_mistyped_grade_is_named_rather_than_made_a_class(bags, tmp_path):
    (tmp_path / "slip.csv").write_text((bags / "labels.csv").read_text().replace("s02,sp1,A,1", "s02,sp1,A,about 1"))
    with pytest.raises(InputError, match="row 4 has 'about 1'"):
        histograph.train(bags, labels=tmp_path / "slip.csv", out=tmp_path / "m")


def test_evaluate_remembers_the_patient_column(bags, tmp_path):
    (tmp_path / "l.csv").write_text((bags / "labels.csv").read_text().replace("patient_id", "donor"))
    files, table = sorted(bags.glob("*.h5")), {"labels": tmp_path / "l.csv"}
    histograph.train(files[::2], out=tmp_path / "m", patient_column="donor", **table, **QUICK)
    with pytest.raises(HistographError, match="trained on its patient"):
        histograph.evaluate(tmp_path / "m", files[1::2], out=tmp_path / "e", **table)
