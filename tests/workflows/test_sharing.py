"""A model names nobody, and its shareable copy holds no one slide's vector."""

import hashlib
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from making import PINK, PURPLE, cosines, encoder_folder, graded_bags, image_file

import histograph
from histograph import HistographError, InputError
from histograph.cohort import seen
from histograph.cohort.patients import Identity
from histograph.features.reading import read_bag
from histograph.grading.grader import Grader
from histograph.regression.distillation import distil
from histograph.regression.ridge import KernelRidge
from histograph.robustness.hardening import student

STORED = Path(__file__).parents[1] / "stored"


def everything_in(folder):
    return b"".join(
        str(path.relative_to(folder)).encode() + path.read_bytes() for path in folder.rglob("*") if path.is_file()
    ).lower()


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    root = tmp_path_factory.mktemp("secret-place")
    for n in range(14):
        image_file(root / "slides" / f"secret-slide-{n}.png", n, (PINK, PURPLE)[n % 2], side=128)
    rows = "".join(f"secret-slide-{n},secret-patient-{n},{('benign', 'tumour')[n % 2]}\n" for n in range(14))
    (root / "labels.csv").write_text(f"slide_id,patient,label\n{rows}")
    encoder_folder(root / "secret-encoder")
    return root


@pytest.mark.parametrize("command", ["train", "harden"])
def test_no_byte_of_a_model_names_a_slide_a_patient_or_a_path(cohort, tmp_path, monkeypatch, command):
    encoder, out = cohort / "secret-encoder", tmp_path / "m"
    pixels = {"encoder": str(encoder), "weights": encoder / "model.safetensors", "tile": 64}
    if command == "train":
        features = histograph.extract(cohort / "slides", out=tmp_path / "f", **pixels).folder
        result = histograph.train(features, labels=cohort / "labels.csv", out=out, folds=2, epochs=1)
    else:
        monkeypatch.setattr(student, "Progress", lambda seconds, real=student.Progress: real(0.1))
        result = histograph.harden(cohort / "slides", labels=cohort / "labels.csv", out=out, teacher="none", **pixels)
        with pytest.raises(InputError, match="--overwrite"):
            histograph.train(bags := graded_bags(tmp_path / "bags", 12), labels=bags / "labels.csv", out=out)
    histograph.export(out, to="shareable", out=tmp_path / "s")
    assert b"secret-patient" in everything_in(result.results)
    slide = cohort / "slides/secret-slide-1.png"
    unsalted = [hashlib.sha256(text).hexdigest()[:16].encode() for text in (slide.read_bytes(), b"secret-patient-1")]
    for folder in (out, tmp_path / "s"):
        assert [
            text for text in (b"secret", bytes(tmp_path.parent).lower(), *unsalted) if text in everything_in(folder)
        ] == []
        with pytest.raises(HistographError, match="trained on a slide with this id"):
            histograph.evaluate(folder, slide, labels=cohort / "labels.csv", out=tmp_path / "e")
        assert histograph.predict(folder, slide, out=tmp_path / "p", heatmaps=False, overwrite=True).predictions
    if command == "train":  # as on another machine
        monkeypatch.setenv("HISTOGRAPH_CACHE", str(tmp_path / "cache"))
        assert Grader.load(out).card.recipe.encoder == str(encoder)
        with pytest.raises(InputError, match="--encoder"):
            histograph.predict(tmp_path / "s", slide, out=tmp_path / "q")
        del pixels["tile"]
        assert histograph.predict(tmp_path / "s", slide, out=tmp_path / "q", runtime="reference", **pixels).predictions


def test_ids_are_hashed_slowly_and_with_their_cohorts_own_salt(monkeypatch):
    monkeypatch.setattr(seen, "SCRYPT_COST", runpy.run_path(seen.__file__)["SCRYPT_COST"])
    one, other = (seen.Seen.of(seen.TRAINED, [Identity("a", "P1", [content])]) for content in "xy")
    assert hashlib.scrypt(b"patient:p1", salt=one.salt.encode(), n=8192, r=8, p=1, dklen=8).hex() in one.digests
    assert set(one.digests).isdisjoint(other.digests)


def test_a_shareable_model_holds_no_slides_vector_and_grades_nearly_alike(tmp_path):
    old, new = (graded_bags(tmp_path / name, 60, prefix=name, seed=seed, width=48) for seed, name in enumerate("on"))
    histograph.train(old, labels=old / "labels.csv", out=tmp_path / "m", folds=2, epochs=2, site_column="site")
    moved = histograph.export([tmp_path / "m", new], to="shareable", out=tmp_path / "s").moved
    original, shared = (safetensors.numpy.load_file(next(tmp_path.glob(f"{name}/weights-*"))) for name in "ms")
    private = [rows for name, rows in original.items() if name.endswith(("landmarks", "references"))]
    bags = [read_bag(path).features for path in old.glob("*.h5")]
    means = np.stack([bag.mean(axis=0) for bag in bags])
    stored_means = original["safeguards.novelty.references"] / original["safeguards.novelty.scale"]
    assert len(private) == 5 and np.allclose(np.sort(stored_means, axis=0), np.sort(means, axis=0), atol=1e-4)
    shared["unscaled"] = shared["safeguards.novelty.references"] / shared["safeguards.novelty.scale"]
    for rows in [*private, means, *bags]:
        for name, tensor in shared.items():
            if tensor.ndim and tensor.size and tensor.size % rows.shape[1] == 0:
                vectors = tensor.reshape(-1, rows.shape[1]) + 1e-12
                assert max(np.abs(cosines(row[None], vectors)).max() for row in rows) < 0.97, name
    before, after = (
        histograph.predict(tmp_path / name, new, out=tmp_path / f"p{name}", heatmaps=False).predictions for name in "ms"
    )
    changes = [
        max(abs(a.probabilities[c] - b.probabilities[c]) for c in "012") for a, b in zip(before, after, strict=True)
    ]
    assert (moved.slides, moved.mean, moved.largest) == pytest.approx((60, np.mean(changes), max(changes)))
    assert 0 < moved.mean < 0.03 and np.mean([each.novelty_score > 1 for each in after]) < 0.15
    assert "sites" not in json.loads((tmp_path / "s/metrics.json").read_text())


def test_distilling_keeps_the_function_and_drops_a_landmark_that_is_one_row():
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.normal(size=(400, 30))).float()
    targets = torch.stack([x[:, 0] + x[:, 1] ** 2, x[:, 2]], dim=1)
    model = KernelRidge(x[:300], torch.ones(30), 0.5, np.arange(300)).solve(targets[:300], 1.0).model
    assert (distil(model)(x[300:]) - model(x[300:])).std() < 0.15 * model(x[300:]).std()
    model.weight[7] = 1e4
    assert (distil(model).landmarks @ model.landmarks[7]).max() < 0.9


def test_a_version_1_hardened_model_keeps_its_record_and_loses_its_names_when_shared(tmp_path):
    sealed = STORED / "defences-1/sealed"
    histograph.export(sealed / "model", to="shareable", out=tmp_path / "s")
    fingerprint = json.loads((sealed / "model/model.json").read_text())["trained_on"]["fingerprints"][1].encode()
    for text in (b"/tmp/", fingerprint, b'"held_out"'):
        assert text in everything_in(sealed / "model") and text not in everything_in(tmp_path / "s")
    shutil.copy(sealed / "12.png", slide := tmp_path / "1.png")
    (labels := tmp_path / "labels.csv").write_text("id,label\n1,benign\n12,tumour")
    for number, model in enumerate((sealed / "model", tmp_path / "s")):
        copy = shutil.copytree(next(model.glob("encoder-*")), tmp_path / f"renamed-{number}")
        features = histograph.extract(slide, out=tmp_path / f"f{number}", encoder=str(copy), runtime="reference").folder
        with pytest.raises(HistographError, match="encoder was hardened on a slide with this id"):
            histograph.index_evaluate(features, labels=labels, out=tmp_path / "i")


def test_a_shareable_model_is_not_put_beside_results_that_name_slides(tmp_path):
    graded_bags(tmp_path / "bags")
    histograph.train(tmp_path / "bags", labels=tmp_path / "bags/labels.csv", out=tmp_path / "m", model="mean", epochs=1)
    with pytest.raises(InputError, match="name slides"):
        histograph.export(tmp_path / "m", to="shareable", out=tmp_path / "m-results", overwrite=True)
