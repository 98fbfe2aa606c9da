"""One rule for who is one patient, in every command."""

import json
import shutil

import numpy as np
import pytest
from making import graded_bags, read_csv

import histograph
from histograph import InputError, UsageError
from histograph.cli import main
from histograph.retrieval.metrics import average_precision, rank
from histograph.robustness import retraining

QUICK = {"model": "mean", "epochs": 1, "folds": 2}


def sections(folder, looks, names, header=None, seed=0):
    """A bag for each name, of the tissue that it maps to. Tissue n is of class n % 2."""
    rng, rows = np.random.default_rng(seed), [f"slide_id,{header or 'note'},label"]
    folder.mkdir()
    for name, tissue in names.items():
        np.save(folder / f"{name}.npy", looks[tissue] + rng.normal(size=(20, 64)))
        rows.append(f"{name},{f'P{tissue}' if header else ''},{'ab'[tissue % 2]}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


LOOKS = np.random.default_rng(0).normal(size=(60, 64))


@pytest.fixture(scope="module")
def anonymous(tmp_path_factory):
    """No patient ids. `again` is another section of training slide 0, and `twin` of new slide 30."""
    root = tmp_path_factory.mktemp("anonymous")
    sections(root / "old", LOOKS, {f"s{n}": n for n in range(30)})
    sections(root / "new", LOOKS, {f"s{n}": n for n in range(30, 44)} | {"again": 0, "twin": 30}, seed=1)
    (root / "pairs.csv").write_text("s31,s1\ns32,s34\n")
    histograph.train(root / "old", labels=root / "old/labels.csv", out=root / "model", **QUICK)
    return root


def test_a_patient_column_under_an_unusual_header_keeps_chance_at_chance(tmp_path):
    bags = sections(tmp_path / "bags", LOOKS, {f"s{n}": n // 6 for n in range(144)}, "anon_patient_id")
    result = histograph.train(bags, labels=bags / "labels.csv", out=tmp_path / "m", epochs=1)
    assert (result.metrics.patients, result.metrics.intervals_over) == (24, "patients")
    assert result.metrics.accuracy < 0.75


def test_evaluate_and_audit_count_the_same_slides_and_patients(anonymous, tmp_path):
    call = {"labels": anonymous / "new/labels.csv", "duplicates": anonymous / "pairs.csv"}
    scored = histograph.evaluate(anonymous / "model", anonymous / "new", out=tmp_path / "e", **call)
    audited = histograph.audit(
        anonymous / "model", anonymous / "new", out=tmp_path / "a", attack="feature-noise@1", **call
    )
    assert (scored.likely_duplicates, scored.metrics.slides, scored.metrics.patients) == (["again"], 14, 12)
    assert scored.failures == audited.failures and "its listed duplicate, s1" in scored.failures[0].cause
    clean = audited.rows[0]
    assert (clean.n, (clean.accuracy_low, clean.accuracy_high)) == (14, scored.metrics.intervals["accuracy"])


def test_nothing_is_said_to_be_over_patients_where_there_are_none(anonymous, tmp_path, capsys):
    old, new = ([str(anonymous / part), "--labels", str(anonymous / part / "labels.csv")] for part in ("old", "new"))
    main(["train", *old, "--out", str(tmp_path / "m"), "--model", "mean", "--epochs", "1"])
    main(["evaluate", str(anonymous / "model"), *new, "--out", str(tmp_path / "e")])
    main(["index", "evaluate", *old, "--out", str(tmp_path / "i"), "--method", "nearest"])
    said = capsys.readouterr().out + (tmp_path / "m/report.html").read_text()
    assert said.count("over slides (no patient ids)") == 4
    assert not any(phrase in said for phrase in ("over patients", "by patient", "30 patients"))


def test_a_search_leaves_out_duplicates_and_gives_one_hit_for_each_pair(anonymous, tmp_path):
    inputs, archive = [anonymous / "old", anonymous / "new"], tmp_path / "archive"
    histograph.index_add(archive, inputs, duplicates=anonymous / "pairs.csv", method="nearest")
    query = sections(tmp_path / "q", LOOKS, {"q": 5}, seed=2)
    (tmp_path / "own.csv").write_text("q,s7\n")
    (answer,) = histograph.search(archive, query, k=100, duplicates=tmp_path / "own.csv").answers
    found = {hit.id for hit in answer.hits}
    assert answer.likely_duplicates == ["s5"] and not found & {"s5", "s7"}
    assert [len(found & pair) for pair in ({"s0", "again"}, {"s30", "twin"}, {"s1", "s31"}, {"s32", "s34"})] == [1] * 4
    assert len(found) == 46 - 6
    assert histograph.search(archive, query, include_own=True).answers[0].hits[0].id == "s5"
    own = histograph.search(archive, anonymous / "old/s1.npy", k=100).answers[0].hits
    assert not {hit.id for hit in own} & {"s1", "s31"}


def test_index_evaluate_scores_the_hits_that_search_returns(tmp_path, monkeypatch):
    names = {f"s{n:02}": n // 4 for n in range(64)}
    bags = sections(tmp_path / "bags", LOOKS, names, "patient")
    monkeypatch.setattr("histograph.retrieval.evaluation.assign_folds", lambda labels, *_: np.arange(64) // 32)
    call = {"labels": bags / "labels.csv", "method": "nearest"}
    (result,) = histograph.index_evaluate(bags, out=tmp_path / "i", folds=2, **call).results
    files, precisions = sorted(bags.glob("*.npy")), []
    for number, (archived, queries) in enumerate([(files[:32], files[32:]), (files[32:], files[:32])]):
        histograph.index_add(tmp_path / str(number), archived, **call)
        for answer in histograph.search(tmp_path / str(number), queries, patient="a new one").answers:
            hits = np.array([[names[hit.id] % 2 for hit in answer.hits]])
            precisions += average_precision(np.array([names[answer.query] % 2]), hits).tolist()
    assert result.map == pytest.approx(np.mean(precisions))


def test_ranking_takes_the_nearest_of_each_group():
    archived, groups = np.arange(8, dtype=np.float32)[:, None], np.array([0, 0, 0, 0, 1, 1, 2, 3])
    assert rank(np.float32([[0], [4.9]]), archived, 3, groups).tolist() == [[0, 4, 6], [5, 6, 3]]


def test_more_than_five_seeds_test_on_as_many_different_folds(tmp_path, monkeypatch):
    bags, tested, split = graded_bags(tmp_path / "bags", 28), {}, retraining.Retrainer.split
    monkeypatch.setattr(retraining.Retrainer, "split", lambda self, seed: tested.setdefault(seed, split(self, seed)))
    call = {"labels": bags / "labels.csv", "out": tmp_path, "model": "mean", "attack": "feature-noise", "share": 0.5}
    histograph.compare(bags, seeds=7, epochs=1, **call)
    assert sorted(row for _, rows in tested.values() for row in rows) == list(range(28))
    with pytest.raises(UsageError, match="lower --seeds"):
        histograph.compare(bags, seeds=15, **call)


def test_an_audit_takes_its_folds_from_the_card_that_names_the_weights(anonymous, tmp_path):
    model = shutil.copytree(anonymous / "model", tmp_path / "m")
    (model / "metrics.json").write_text(json.dumps({"split": {"fold_of": {f"s{n}": 0 for n in range(30)}}}))
    histograph.audit(
        model, anonymous / "old", labels=anonymous / "old/labels.csv", out=tmp_path, attack="feature-noise@1"
    )
    held_out = read_csv(anonymous / "model-results/cross_validation.csv")
    assert [row["clean"] for row in read_csv(tmp_path / "worst-cases.csv")] == [row["prediction"] for row in held_out]


@pytest.mark.parametrize("call", [histograph.evaluate, histograph.audit])
def test_a_label_that_the_model_lacks_stops_before_any_figure(anonymous, tmp_path, call):
    (tmp_path / "l.csv").write_text((anonymous / "new/labels.csv").read_text().replace("s33,,b", "s33,,c"))
    with pytest.raises(InputError, match="row 5 has 'c', which is none of the model's classes"):
        call(anonymous / "model", anonymous / "new", labels=tmp_path / "l.csv", out=tmp_path / "e")
    assert not (tmp_path / "e").exists()


@pytest.mark.parametrize(
    ("folder", "tables", "slides", "left_out"),
    [("tcga_placeholders", ["labels.csv"], 40, 9), ("tcga_normal_slides", ["clini.csv", "slides.csv"], 24, 8)],
)
def test_tcgas_tables_give_ordered_grades(data, tmp_path, caplog, folder, tables, slides, left_out):
    root = data / "odd" / folder
    result = histograph.train(root / "features", labels=[root / name for name in tables], out=tmp_path / "m", **QUICK)
    assert (result.metrics.slides, result.classes.ordered, len(result.without_label)) == (slides, True, left_out)
    assert all(name in caplog.text for name in result.without_label)
    assert [row["slide"] for row in read_csv(result.results / "left_out.csv")] == result.without_label


def test_evaluate_leaves_out_all_that_is_linked_to_a_slide_that_it_rules_out(anonymous, tmp_path):
    new = shutil.copytree(anonymous / "new", tmp_path / "new")
    shutil.copy(new / "s31.npy", new / "copy.npy")
    rows = [f"s{n},P{31 if n == 33 else n},{'ab'[n % 2]}" for n in range(30, 44)]
    (new / "labels.csv").write_text("\n".join(["slide_id,patient_id,label", *rows, "copy,X,b"]))
    call = {"labels": new / "labels.csv", "duplicates": anonymous / "pairs.csv", "out": tmp_path / "e"}
    failures = histograph.evaluate(anonymous / "model", new, **call).failures
    assert sorted(failure.source[len(str(new)) + 1 :] for failure in failures) == ["copy.npy", "s31.npy", "s33.npy"]


def test_a_copy_under_another_patient_joins_the_two_in_an_archive(tmp_path):
    bags = sections(tmp_path / "bags", LOOKS, {f"s{n}": n // 2 for n in range(8)}, "patient_id")
    shutil.copy(bags / "s0.npy", bags / "z.npy")
    (bags / "labels.csv").write_text((bags / "labels.csv").read_text() + "\nz,X1,a")
    histograph.index_add(tmp_path / "archive", bags, labels=bags / "labels.csv")
    np.save(query := tmp_path / "query.npy", LOOKS[:5])
    (answer,) = histograph.search(tmp_path / "archive", query, patient="X1", k=8).answers
    assert {hit.patient for hit in answer.hits} == {"P1", "P2", "P3"}
