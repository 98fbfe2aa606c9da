import itertools
import shutil

import h5py
import numpy as np
import pytest
import torch
from making import PINK, PURPLE, image_file, read_csv

import histograph
from histograph import HistographError, UsageError
from histograph.encoders.encoder import find_encoder
from histograph.encoders.networks import build_network
from histograph.grading.batch import Batch, Sample
from histograph.robustness.hardening import student
from histograph.robustness.hardening.feature_threat import FeatureThreat

SMALL = {"tile": 64}


def cohort(folder, numbers, colours):
    for number in numbers:
        image_file(folder / f"{number}.png", number, colours[number % 2], side=256)
    rows = "".join(f"{n},p{n // 4}-{n % 2},{('benign', 'tumour')[n % 2]}\n" for n in numbers)
    (folder / "labels.csv").write_text(f"slide_id,patient_id,label\n{rows}")
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory, tiny):
    """An undefended model of two classes that differ by a few grey levels."""
    root, colours = tmp_path_factory.mktemp("plain"), ((222, 150, 192), (218, 147, 190))
    cohort(root / "old", range(40), colours), cohort(root / "new", range(40, 42), colours)
    histograph.extract(root / "old", out=root / "features", encoder=tiny, **SMALL)
    histograph.train(root / "features", labels=root / "old/labels.csv", out=root / "model", folds=2, epochs=2)
    return root


def test_predict_refers_a_tampered_slide_and_maps_its_tiles(plain, tmp_path):
    histograph.attack(plain / "model", plain / "new/41.png", out=tmp_path, attack="fgsm", tiles=2)
    histograph.predict(plain / "model", [tmp_path / "attacked", plain / "new/40.png"], out=tmp_path / "p")
    clean, attacked = read_csv(tmp_path / "p/predictions.csv")
    assert (clean["review"], clean["conformal_set"], clean["vote"]) == ("", "benign", "benign")
    assert int(clean["certified_tiles"]) >= 4
    assert "looks tampered with" in attacked["review"]
    assert sum(float(tile["tamper"]) > 1 for tile in read_csv(tmp_path / "p/tiles/41.csv")) == 2
    assert [path.name for path in (tmp_path / "p/tamper").glob("*.png")] == ["41.png"]
    with pytest.raises(UsageError, match=r"such as 0\.9"):
        histograph.predict(plain / "model", plain / "new", out=tmp_path / "p", coverage=90)


def test_features_kept_without_their_texture_are_made_again_for_a_slide_and_unchecked_otherwise(plain, tmp_path):
    call = {"out": tmp_path, "heatmaps": False}
    before = histograph.predict(plain / "model", plain / "new/40.png", **call).predictions
    with h5py.File(tmp_path / "features/40.h5", "r+") as file:
        del file["texture"]
    assert histograph.predict(plain / "model", tmp_path / "features/40.h5", **call).predictions[0].tamper_score is None
    assert histograph.predict(plain / "model", plain / "new/40.png", **call).predictions == before


def test_the_audit_attacks_each_safeguard(plain, tmp_path):
    named = ["pgd@4/255", "unnoticed-pgd@4/255", "outvote@2,16"]
    result = histograph.audit(
        plain / "model", plain / "new", labels=plain / "new/labels.csv", out=tmp_path, attack=named
    )
    rows = {(row.attack, row.spelt_budget): row for row in result.rows}
    blind, adapted = rows["pgd", "4/255"], rows["unnoticed-pgd", "4/255"]
    assert (blind.accuracy, blind.flagged, blind.unnoticed) == (0, 1, 0)
    assert adapted.flagged < blind.flagged
    assert [rows[name, k].accuracy for name in ("outvote", "certified") for k in ("2", "16")] == [1, 0, 1, 0]
    assert [check.holds for check in result.checks if "certificate" in check.claim] == [True]


def test_the_feature_threat_moves_a_linear_score_by_its_exact_worst_case():
    reach, weights = torch.diag(torch.tensor([3.0, 0.5])), torch.tensor([1.0, 8.0])
    batch = Batch.of([Sample(np.zeros((2, 2), np.float32))])
    moved = FeatureThreat(reach)(batch, lambda b: (b.x @ weights).sum())
    assert (moved.x @ weights).tolist() == pytest.approx([5, 5])  # ‖(3 · 1, 0.5 · 8)‖


@pytest.fixture(scope="module")
def hardened(tmp_path_factory, tiny):
    """Interrupted after its first step, resumed, and then moved."""
    root = tmp_path_factory.mktemp("hardened")
    cohort(root / "old", range(24), (PINK, PURPLE)), cohort(root / "new", range(40, 42), (PINK, PURPLE))
    (root / "old/23.png").write_text("not an image")
    call = {"labels": root / "old/labels.csv", "out": root / "out", "encoder": tiny, "teacher": tiny, "model": "mean"}
    steps, step = [], student.Student._step

    def counted(self, lesson, done):
        steps.append(done)
        if len(steps) == 2:
            raise KeyboardInterrupt
        step(self, lesson, done)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(student.Student, "_step", counted)
        patch.setattr(student, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(student, "Progress", lambda seconds, real=student.Progress, **kept: real(6, **kept))
        with pytest.raises(KeyboardInterrupt):
            histograph.harden(root / "old", minutes=20, **call, **SMALL)
        patch.setattr(student, "SECONDS_BETWEEN_CHECKPOINTS", 60)
        next(root.glob("out-results/.histograph/progress/*/seconds")).write_text(
            "1300"
        )  # as if it had overrun its time
        result = histograph.harden(root / "old", minutes=20, **call, **SMALL)
    assert steps[2] == steps[1] > 0
    (root / "out").rename(root / "model")
    return root, result


def test_a_hardened_model_is_an_ordinary_one(hardened, tiny, tmp_path):
    root, result = hardened
    assert ["23.png" in failure.source for failure in result.failures] == [True]
    graded = histograph.predict(root / "model", root / "new", out=tmp_path / "p").predictions
    assert [each.prediction for each in graded] == ["benign", "tumour"]
    call = {"labels": root / "new/labels.csv", "attack": "pgd@2/255,1", "restarts": 1}
    audited = histograph.audit(root / "model", root / "new", out=tmp_path / "a", **call)
    assert [row.accuracy for row in audited.rows if row.attack == "pgd"] == [1, 0]
    histograph.index_add(
        tmp_path / "r", root / "old", labels=root / "old/labels.csv", encoder=str(root / "model"), **SMALL
    )
    assert histograph.search(tmp_path / "r", root / "new/41.png").answers[0].hits[0].label == "tumour"
    before, after = (build_network(find_encoder(str(name))).weights() for name in (tiny, root / "model"))
    assert not any(torch.equal(before[name], after[name]) for name in before if name.endswith("conv1.weight"))


def test_no_image_that_hardened_the_encoder_ever_tests_it(hardened, tiny, tmp_path):
    root, result = hardened
    held_out = {row["slide_id"]: row["patient"] for row in read_csv(result.results / "held_out.csv")}
    patient = {row["slide_id"]: row["patient_id"] for row in read_csv(root / "old/labels.csv")}
    saw = [name for name in patient if name not in (*held_out, "23")]
    assert len(held_out) == result.metrics.slides > 0
    assert {patient[name] for name in saw}.isdisjoint(held_out.values())

    shutil.copy(root / f"old/{saw[0]}.png", tmp_path / "renamed.png")
    (labels := tmp_path / "labels.csv").write_text("slide_id,label\nrenamed,benign\n40,benign\n41,tumour")
    inputs = [tmp_path / "renamed.png", root / "new"]
    audited = histograph.audit(root / "model", inputs, labels=labels, out=tmp_path / "a", attack="feature-noise@1")
    assert ["another name" in failure.cause for failure in audited.failures] == [True]
    copy = shutil.copytree(next(root.glob("model/encoder-*")), tmp_path / "renamed-encoder")
    weights = shutil.copy(copy / "model.safetensors", tmp_path / "alone.safetensors")
    slides = [root / f"old/{name}.png" for name in saw[:4]]
    histograph.extract(slides, out=tmp_path / "f", encoder=str(copy), **SMALL)
    histograph.extract(slides, out=tmp_path / "g", encoder=tiny, weights=weights, **SMALL)
    shutil.rmtree(copy), weights.unlink()
    for call, features in itertools.product((histograph.train, histograph.index_evaluate), "fg"):
        with pytest.raises(HistographError, match="encoder was hardened on"):
            call(tmp_path / features, labels=root / "old/labels.csv", out=tmp_path / "t")
    with pytest.raises(UsageError, match="hardened already"):
        histograph.harden(root / "old", labels=root / "old/labels.csv", out=tmp_path / "h", encoder=str(root / "model"))


def test_a_budget_too_short_is_refused_with_one_that_would_do(plain, tiny, tmp_path):
    call = {"labels": plain / "old/labels.csv", "out": tmp_path, "encoder": tiny, "teacher": plain / "features"}
    with pytest.raises(UsageError, match=r"Give --minutes \d+ or more"):
        histograph.harden(plain / "old", minutes=1e-4, **call, **SMALL)
