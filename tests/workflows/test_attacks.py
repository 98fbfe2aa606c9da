import logging
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import openslide
import pytest
from making import graded_bags, image_file, pretrained, read_csv, slide_file
from PIL import Image

import histograph
from histograph import HistographError, InputError, UsageError
from histograph.features.reading import read_bag
from histograph.robustness.attacks.table import ATTACKS, EPSILON
from histograph.robustness.budgets import BrokenRule
from histograph.robustness.judge import Judge
from histograph.slides import layers
from histograph.slides.writing import write_pyramid
from histograph.storage import hash_file

COLOURS = {"benign": (222, 150, 192), "tumour": (214, 144, 188)}
QUICK = {"steps": 8, "restarts": 1, "queries": 12}
ON_PIXELS = [name for name, attack in ATTACKS.items() if attack.unit.surface == "pixels"]


def cohort(folder, make, suffix, numbers):
    for number in numbers:
        make(folder / f"{number}{suffix}", number, colour=list(COLOURS.values())[number % 2])
    rows = "".join(f"{number},{list(COLOURS)[number % 2]}\n" for number in numbers)
    (folder / "labels.csv").write_text(f"slide_id,label\n{rows}")
    return folder


@pytest.fixture(scope="module", params=["slides", "images"])
def pixels(request, tmp_path_factory, tiny):
    """Two classes whose colours differ by a few grey levels, a model of them, and two new cases."""
    root = tmp_path_factory.mktemp(request.param)
    make, suffix = (slide_file, ".tiff") if request.param == "slides" else (image_file, ".png")
    cohort(root / "old", make, suffix, range(12)), cohort(root / "new", make, suffix, (20, 21))
    histograph.extract(root / "old", out=root / "features", encoder=tiny)
    histograph.train(root / "features", labels=root / "old/labels.csv", out=root / "model", folds=2, epochs=2)
    return root


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    root = tmp_path_factory.mktemp("bags")
    graded_bags(root / "old", 36), graded_bags(root / "new", 6, prefix="n", seed=1)
    histograph.train(root / "old", labels=root / "old/labels.csv", out=root / "model", folds=2, epochs=8)
    return root


def pixels_of(path):
    with openslide.open_slide(path) as slide:
        return np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB")).astype(int)


def predictions(model, inputs, out):
    return {p.slide_id: p.prediction for p in histograph.predict(model, inputs, out=out, heatmaps=False).predictions}


@pytest.mark.parametrize("name", ON_PIXELS)
def test_each_attack_on_pixels_keeps_its_budget_and_is_judged_as_predict_would(pixels, name, tmp_path):
    if name == "resnet-fgsm":
        pretrained("resnet50")
    (source,) = (pixels / "new").glob("21.*")
    original, bounded = hash_file(source), ATTACKS[name].unit is EPSILON
    result = histograph.attack(
        pixels / "model", source, out=tmp_path, attack=name, epsilon=0.03 if bounded else None, **QUICK
    )
    stored = tmp_path / "attacked" / source.name
    change = np.abs(pixels_of(stored) - pixels_of(source)).max()
    assert change > 0
    assert change <= 7 or not bounded  # 0.03 is 7.65 grey levels
    assert predictions(pixels / "model", stored, tmp_path / "p") == {"21": result.slides[0].after}
    assert hash_file(source) == original
    assert (tmp_path / "pictures/21.png").exists()


def test_pgd_turns_cancer_benign_where_noise_does_not(pixels, tmp_path):
    call = {"labels": pixels / "new/labels.csv", "out": tmp_path, "epsilon": "8/255", **QUICK}
    noise = histograph.attack(pixels / "model", pixels / "new", attack="noise", **call)
    assert noise.scores["accuracy"] == (1, 1)
    result = histograph.attack(pixels / "model", pixels / "new", target="benign", **call)
    assert [(s.before, s.after, s.changed > 0) for s in result.slides] == [
        ("benign", "benign", False),
        ("tumour", "benign", True),
    ]
    assert predictions(pixels / "model", tmp_path / "attacked", tmp_path / "p") == {"20": "benign", "21": "benign"}
    with pytest.raises(InputError, match="overwritten"):
        histograph.attack(pixels / "model", tmp_path / "attacked", out=tmp_path)


@pytest.mark.parametrize("name", ["pgd", "square", "noise"])
def test_a_budget_of_one_tile_changes_one_tile(pixels, name, tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_MOST_BYTES_IN_MEMORY", 0)  # as for a large slide
    (source,) = (pixels / "new").glob("21.*")
    histograph.attack(pixels / "model", source, out=tmp_path, attack=name, tiles=1, **QUICK)
    changed = np.argwhere((pixels_of(tmp_path / "attacked" / source.name) != pixels_of(source)).any(axis=2))
    assert len(np.unique(changed // (320 if source.suffix == ".tiff" else 256), axis=0)) == 1
    if source.suffix == ".tiff":
        with openslide.OpenSlide(tmp_path / "attacked" / source.name) as slide:
            assert (slide.dimensions, slide.level_count) == ((1280, 960), 2)
            assert float(slide.properties["tiff.XResolution"]) == 10_000 / 0.5


def test_a_pyramid_is_written_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_MOST_BYTES_IN_MEMORY", 1 << 20)
    tracemalloc.start()
    write_pyramid(tmp_path / "a.tiff", np.broadcast_to(np.uint8([200, 100, 150]), (7000, 7001, 3)), 0.5, "zlib")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 7000 * 7001 * 3 / 3
    with openslide.OpenSlide(tmp_path / "a.tiff") as slide:
        assert slide.level_dimensions == ((7000, 7001)[::-1], (1751, 1750), (438, 438))
        assert slide.read_region((6900, 6900), 2, (1, 1)).getpixel((0, 0)) == (200, 100, 150, 255)


def test_a_search_is_attacked_through_its_query(pixels, tmp_path):
    histograph.index_add(tmp_path / "archive", pixels / "features", labels=pixels / "old/labels.csv")
    call = {"labels": pixels / "new/labels.csv", "out": tmp_path / "out", "epsilon": "16/255", "k": 3}
    result = histograph.attack(tmp_path / "archive", pixels / "new", **call)
    assert result.scores == {"mAP": (1, 0), "mMV": (1, 0)}
    answers = histograph.search(tmp_path / "archive", tmp_path / "out/attacked", k=3).answers
    assert [{hit.label for hit in answer.hits} for answer in answers] == [{"tumour"}, {"benign"}]
    with pytest.raises(UsageError, match="pixels of its query"):
        histograph.attack(tmp_path / "archive", pixels / "new", attack="edges", out=tmp_path / "out")


@pytest.mark.parametrize("pixels", ["slides"], indirect=True)
def test_the_default_audit_of_pixels_and_a_bad_slide(pixels, tmp_path):
    pretrained("resnet50")
    shutil.copytree(pixels / "new", tmp_path / "in")
    (tmp_path / "in/22.svs").touch()
    (tmp_path / "in/labels.csv").write_text("slide_id,label\n21,tumour\n22,benign")
    call = {"labels": tmp_path / "in/labels.csv", "out": tmp_path / "out", "epsilon": "8/255", **QUICK}
    result = histograph.audit(pixels / "model", tmp_path / "in", **call)
    rows = {(row.attack, row.spelt_budget): row for row in result.rows}
    assert set(ON_PIXELS) <= {name for name, _ in rows}
    assert rows["pgd", "unbounded"].accuracy == rows["worst-pixels", "8/255"].accuracy == 0
    assert (rows["none", ""].cancer_to_benign, rows["pgd:benign", "8/255"].cancer_to_benign) == (0, 1)
    assert ("resnet-fgsm", "0.15") in rows
    assert ["22.svs" in failure.source for failure in result.failures] == [True]
    assert not list((tmp_path / "out").glob(".*scratch*"))


@pytest.mark.parametrize("name", sorted(set(ATTACKS) - set(ON_PIXELS)))
def test_each_attack_on_graphs_keeps_its_budget(bags, name, tmp_path):
    surface = ATTACKS[name].unit.surface
    budget = 2 if surface == "tiles" else 0.25
    result = histograph.attack(bags / "model", bags / "new", out=tmp_path, attack=name, epsilon=budget, **QUICK)
    assert surface != "tiles" or {slide.changed for slide in result.slides} == {budget}
    assert all(slide.changed for slide in result.slides)
    if surface == "edges":
        assert [len(read_csv(tmp_path / f"attacked/{s.slide_id}.csv")) for s in result.slides] == [
            slide.changed for slide in result.slides
        ]
        return
    after = {slide.slide_id: slide.after for slide in result.slides}
    assert predictions(bags / "model", tmp_path / "attacked", tmp_path / "p") == after
    clean, attacked = (read_bag(folder / "n00.h5") for folder in (bags / "new", tmp_path / "attacked"))
    assert len(np.unique(attacked.coords, axis=0)) == len(attacked.features)
    assert abs(len(attacked.features) - len(clean.features)) <= len(clean.features) / 4 * (
        surface not in ("features", "tiles")
    )
    if surface == "features":
        training = np.concatenate([read_bag(path).features for path in (bags / "old").glob("*.h5")])
        assert (np.abs(attacked.features - clean.features) <= 0.2501 * training.std(axis=0, ddof=1)).all()


@pytest.mark.parametrize(
    ("name", "cheat", "rule"),
    [
        ("random-edges", lambda job: [job.sample.graph.pairs], "flips are not"),
        ("random-removal", lambda job: [np.arange(5)], "nodes are over"),
        ("random-nodes", lambda job: [np.zeros((5, 12))], "nodes are over"),
        ("feature-noise", lambda job: [job.oracle.look(job.sample).gradient], "does not grant"),
    ],
)
def test_the_judge_stops_an_attack_that_cheats(bags, name, cheat, rule, tmp_path, monkeypatch):
    monkeypatch.setitem(ATTACKS, name, replace(ATTACKS[name], run=cheat))
    with pytest.raises(BrokenRule, match=rule):
        histograph.attack(bags / "model", bags / "new", out=tmp_path, attack=name)


@pytest.mark.parametrize(
    ("cheat", "rule"),
    [(lambda job: job.oracle.look(job.sample), "gradient"), (lambda job: job.oracle.ask(job.sample), "3 queries")],
)
def test_a_black_box_gets_no_gradients_and_no_extra_queries(bags, cheat, rule, tmp_path, monkeypatch):
    black_box = replace(ATTACKS["feature-noise"], uses="scores", run=lambda job: [cheat(job) for _ in range(4)])
    monkeypatch.setitem(ATTACKS, "feature-noise", black_box)
    with pytest.raises(BrokenRule, match=rule):
        histograph.attack(bags / "model", bags / "new", out=tmp_path, attack="feature-noise", queries=3)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"attack": "pgd"}, "feature files lack"),
        ({"attack": "features", "knowledge": "grey"}, "gradients, which a grey-box attacker lacks"),
        ({"attack": "meta-gradient", "knowledge": "black"}, "surrogate"),
        ({"attack": "meta-gradient", "target": "benign"}, "cannot aim"),
        ({"attack": "square", "stage": "poisoning"}, "before training"),
        ({"attack": "edges", "stage": "poisoning"}, "--labels"),
        ({"attack": "edges", "tiles": 3}, "makes neither"),
        ({"attack": "features", "target": "7"}, "0, 1, 2"),
        ({"attack": "pgd", "epsilon": 2}, "such as 2/255"),
        ({"attack": "pgd", "epsilon": "1/0"}, "not a number"),
        ({"attack": "pgd", "epsilon": "nan"}, "not a number"),
        ({"attack": "nettack"}, "Choose from"),
        ({"steps": 0}, "1 or more"),
    ],
)
def test_what_is_impossible_is_refused_with_the_reason(bags, call, reason, tmp_path):
    with pytest.raises(UsageError, match=reason):
        histograph.attack(bags / "model", bags / "new", out=tmp_path, **call)


def test_targeted_poisoning_alters_only_the_targets_training_slides(bags, tmp_path):
    call = {"attack": "features", "epsilon": 3, "stage": "poisoning", "target": "benign", **QUICK}
    result = histograph.attack(bags / "model", bags / "old", labels=bags / "old/labels.csv", out=tmp_path, **call)
    labels = {row["slide_id"]: row["isup_grade"] for row in read_csv(bags / "old/labels.csv")}
    stored = {path.stem: read_bag(path).features for path in (tmp_path / "attacked").glob("*.h5")}
    assert {slide.slide_id for slide in result.slides} == set(labels) - set(stored)
    for name, features in stored.items():
        assert (features != read_bag(bags / f"old/{name}.h5").features).any() == (labels[name] == "0")
    assert result.scores["accuracy"][1] < result.scores["accuracy"][0]


def test_an_audit_reports_checks_itself_and_resumes(bags, tmp_path, monkeypatch, caplog):
    shutil.copytree(bags / "model", model := tmp_path / "<b>$x^$")
    call = {"labels": bags / "new/labels.csv", "out": tmp_path / "out", **QUICK}
    with caplog.at_level(logging.INFO, "histograph"):
        result = histograph.audit(model, bags / "new", **call)
    assert "should take about" in caplog.text
    clean, *rows = read_csv(tmp_path / "out/audit.csv")
    assert list(clean)[:7] == ["model", "attack", "budget", "share", "accuracy", "kappa", "n"]
    evaluated = histograph.evaluate(model, bags / "new", labels=call["labels"], out=tmp_path / "e").metrics
    assert (clean["attack"], float(clean["accuracy"])) == ("none", pytest.approx(evaluated.accuracy))
    of_grade = [row for row in rows if row["attack"] not in ("outvote", "certified")]
    bounded = [float(row["accuracy"]) for row in of_grade if row["spelt_budget"] != "unbounded"]
    assert "features:furthest" in {row["attack"] for row in rows}
    assert (rows[-1]["attack"], bounded[-1]) == ("worst-case", min(bounded))
    cases = read_csv(tmp_path / "out/worst-cases.csv")
    assert np.mean([case["worst"] == case["label"] for case in cases]) == pytest.approx(bounded[-1])
    assert {"features: without a bound, accuracy is zero", "edges: beats random-edges at each budget"} <= {
        check.claim for check in result.checks if check.holds
    }
    page = (tmp_path / "out/audit.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert "http" not in page.replace("http-equiv", "").partition("data:image")[0]
    assert page.count("data:image/png") > 10

    monkeypatch.setattr(Judge, "evade", lambda *_, **__: pytest.fail("ran again"))
    assert histograph.audit(model, bags / "new", **call).rows == result.rows


def test_an_audit_notices_a_broken_attack(bags, tmp_path, monkeypatch):
    idle = replace(ATTACKS["features"], run=lambda job: [0 * job.sample.vectors])
    monkeypatch.setitem(ATTACKS, "features", idle)
    named = ["features@2,100", "feature-noise@2"]
    result = histograph.audit(bags / "model", bags / "new", labels=bags / "new/labels.csv", out=tmp_path, attack=named)
    assert [check.holds for check in result.checks] == [True, False, False]
    assert "FAILS" in (tmp_path / "audit.html").read_text(encoding="utf-8")


def test_training_slides_are_audited_by_the_member_that_held_them_out(bags, tmp_path):
    shutil.copytree(bags / "old", tmp_path / "in")
    shutil.copy(tmp_path / "in/s00.h5", tmp_path / "in/renamed.h5")
    with (tmp_path / "in/labels.csv").open("a") as file:
        file.write("\nrenamed,other,A,0")
    call = {"labels": tmp_path / "in/labels.csv", "out": tmp_path / "out", "attack": "random-edges@5%"}
    result = histograph.audit(bags / "model", tmp_path / "in", **call)
    held_out = read_csv(bags / "model-results/cross_validation.csv")
    assert result.cross_validated == 36
    assert [row["clean"] for row in read_csv(tmp_path / "out/worst-cases.csv")] == [r["prediction"] for r in held_out]
    assert "under another name" in result.failures[0].cause


def test_compare_attacks_test_slides_without_their_labels_and_resumes(bags, tmp_path, monkeypatch):
    told, tamper = {}, Judge.tamper
    monkeypatch.setattr(Judge, "tamper", lambda j, s, t: told.update({s.bag.id: s.label}) or tamper(j, s, t))
    call = {"labels": bags / "old/labels.csv", "out": tmp_path, "epochs": 2, "seeds": 1, "share": [0.5, "100%"]}
    result = histograph.compare(bags / "old", model=["no-denoiser", "vit"], **call)
    assert (len(told), list(told.values()).count(None)) == (36, result.cells[0].n)
    assert {(cell.model, cell.attack, cell.attacked) for cell in result.cells} == {
        *((model, "none", "neither") for model in ("no-denoiser", "vit")),
        *(("no-denoiser", "meta-gradient", side) for side in ("train", "test", "both")),
        ("no-denoiser", "edges", "test"),
    }
    monkeypatch.setattr("histograph.robustness.retraining.Retrainer.train", lambda *_: pytest.fail("trained again"))
    assert histograph.compare(bags / "old", model=["no-denoiser", "vit"], **call).cells == result.cells


def test_the_papers_experiment_on_a_cohort_in_pandas_layout(tmp_path, tiny):
    pretrained("resnet50")
    rows = ["image_id,data_provider,isup_grade,gleason_score"]
    for number in range(12):
        grade, name = (0, 1, 1, 5, 5, 1 + 4 * (number > 5))[number % 6], f"{number:032x}"
        slide_file(tmp_path / "train_images" / f"{name}.tiff", number, colour=(225 - 15 * grade, 150 - 9 * grade, 195))
        rows.append(f"{name},radboud,{grade},{ {0: 'negative', 1: '3+3', 5: '5+5'}[grade] }")
    (tmp_path / "train.csv").write_text("\n".join(rows))
    call = {"preset": "paper", "without_benign": True, "encoder": tiny, "epochs": 1, "seeds": 1, "share": 0.5}
    result = histograph.compare(tmp_path / "train_images", labels=tmp_path / "train.csv", out=tmp_path / "out", **call)
    papers = {(cell.attack, cell.model) for cell in result.cells if cell.attacked == "both"}
    models = ["graph-transformer", "no-denoiser", "chebnet", "gat", "vit"]
    assert papers == {("meta-gradient", m) for m in models[:4]} | {("resnet-fgsm", m) for m in models}
    assert len(list((tmp_path / "out/features").glob("*.h5"))) == 10
    assert "the paper&#39;s case" in (tmp_path / "out/compare.html").read_text(encoding="utf-8")


def test_a_users_own_files_in_the_output_folder_are_left_alone(pixels, tmp_path):
    for name in ("pictures", "tamper", ".scratch"):
        shutil.copytree(pixels / "new", tmp_path / name)
    before = {path: hash_file(path) for path in tmp_path.glob("*/2*")}
    with pytest.raises(HistographError, match="did not write"):
        histograph.attack(pixels / "model", tmp_path / "pictures", out=tmp_path, attack="noise")
    histograph.predict(pixels / "model", tmp_path / "tamper", out=tmp_path)
    assert {path: hash_file(path) for path in before} == before


def test_one_feature_file_does_not_spare_the_slides_their_attacks(pixels, tmp_path):
    (tmp_path / "labels.csv").write_text("slide_id,label\n0,benign\n21,tumour")
    with pytest.raises(UsageError, match=r"0\.h5"):
        histograph.audit(
            pixels / "model", [pixels / "new", pixels / "features/0.h5"], labels=tmp_path / "labels.csv", out=tmp_path
        )


def test_a_mask_holds_for_the_attacked_copy(pixels, tmp_path):
    Image.fromarray(np.pad(np.full((6, 4), 255, np.uint8), ((0, 0), (0, 4 if pixels.name[0] == "s" else 2)))).save(
        tmp_path / "m.png"
    )
    call = {"attack": "noise", "mask": tmp_path / "m.png", "out": tmp_path}
    (slide,) = histograph.attack(pixels / "model", next((pixels / "new").glob("21.*")), **call).slides
    graded = histograph.predict(pixels / "model", tmp_path / "attacked", out=tmp_path / "p", mask=tmp_path / "m.png")
    assert slide.after == graded.predictions[0].prediction


def test_attack_counts_no_training_slide_in_its_figures(bags, tmp_path):
    call = {"labels": bags / "old/labels.csv", "out": tmp_path, "attack": "random-edges"}
    assert histograph.attack(bags / "model", bags / "old/s00.h5", **call).scores == {}


def test_aiming_at_the_furthest_grade_is_what_lowers_kappa(bags, tmp_path):
    call = {"labels": bags / "new/labels.csv", "out": tmp_path, "attack": ["features@100", "features:furthest@100"]}
    *_, nearest, furthest = histograph.audit(bags / "model", bags / "new", **call).rows  # no bounded worst case
    assert (nearest.accuracy, furthest.attack) == (0, "features:furthest")
    assert furthest.kappa < nearest.kappa
