import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import h5py
import numpy as np
import pytest
from making import PINK, PURPLE, graded_bags, image_file, read_csv, stained
from PIL import Image

import histograph
from histograph import InputError, UsageError
from histograph.cohort.labels import Case
from histograph.features.reading import read_bag
from histograph.retrieval import index
from histograph.retrieval.editing import edit_archive
from histograph.slides.writing import write_pyramid


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    return graded_bags(tmp_path_factory.mktemp("bags"))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return graded_bags(tmp_path_factory.mktemp("new"), 6, prefix="n", seed=1)


@pytest.fixture(scope="module")
def built(bags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    assert len(histograph.index_add(folder, bags, labels=bags / "labels.csv").added) == 36
    return folder


@pytest.fixture
def archive(built, tmp_path):
    return shutil.copytree(built, tmp_path / "archive")


def hits(archive, query, **options):
    (answer,) = histograph.search(archive, query, **options).answers
    return answer.hits


def ids(archive, query, **options):
    return [hit.id for hit in hits(archive, query, **options)]


def dump(archive):
    with closing(sqlite3.connect(archive / "archive.sqlite")) as connection:
        return list(connection.iterdump())


def test_slides_find_slides_of_their_grade_alone_or_in_a_batch(built, new, tmp_path):
    result = histograph.search(built, new, k=3, out=tmp_path / "hits.csv", picture=tmp_path / "hits.png")
    assert [answer.hits[0].label for answer in result.answers] == list("001122")
    assert result.answers[3].hits == hits(built, new / "n03.h5", k=3)
    rows = read_csv(tmp_path / "hits.csv")
    assert list(rows[0])[:5] == ["query", "rank", "id", "label", "distance"]
    assert (len(rows), rows[0]["label_of"], rows[0]["site"] in "AB") == (18, "slide", True)
    assert (tmp_path / "hits.png").exists()
    choice = histograph.index_info(built).levels["slide"].choice
    assert "over nearest" in choice.reason and choice.method in choice.scores


@pytest.mark.parametrize("level", ["tile", "region", "slide"])
def test_hits_are_distinct_cases_and_never_the_querys_patient(built, bags, level):
    found = hits(built, bags / "s02.h5", k=40, level=level, region=(0, 0, 256, 1024))
    assert sorted(hit.patient for hit in found) == sorted(f"sp{n}" for n in range(18) if n != 1)
    assert [hit.distance for hit in found] == sorted(hit.distance for hit in found)
    assert "sp4" not in [hit.patient for hit in hits(built, bags / "s02.h5", k=40, level=level, patient="SP4")]


def test_a_tile_finds_itself_only_if_asked_to(built, bags):
    first = hits(built, bags / "s02.h5", region=(300, 300, 10, 10), include_own=True)[0]
    assert (first.id, first.box, first.distance) == ("s02", (256, 256, 256, 256), pytest.approx(0, abs=1e-4))


def test_filters_on_any_column_and_text_stays_text(built, new):
    query = new / "n00.h5"
    found = hits(built, query, k=40, where=[("Site", "a"), ("label", "1.0"), ("label", "2")])
    assert {(hit.metadata["site"], hit.label) for hit in found} == {("A", "1"), ("A", "2")}
    assert {hit.label for hit in hits(built, query, where={"ISUP grade": 2})} == {"2"}
    assert ids(built, query, where={"id": "s07"}) == ["s07"]
    assert ids(built, query, where={"site": "' OR 1=1 --"}) == []
    with pytest.raises(UsageError, match=r"no column 'organ'.*site"):
        histograph.search(built, query, where={"organ": "x"})


def test_a_query_unlike_anything_is_marked(built, new, tmp_path):
    np.save(tmp_path / "odd.npy", np.full((5, 12), 9.0))
    answers = histograph.search(built, [new / "n00.h5", tmp_path / "odd.npy"]).answers
    assert [answer.close_match for answer in answers] == [True, False]


def test_adding_again_changes_nothing_even_under_another_name(archive, bags, tmp_path):
    before = dump(archive)
    copy = shutil.copy(bags / "s00.h5", tmp_path / "copy.h5")
    assert len(histograph.index_add(archive, [bags, copy], labels=bags / "labels.csv").unchanged) == 37
    assert len(histograph.index_add(archive, bags).unchanged) == 36
    other = shutil.copy(graded_bags(tmp_path / "other", 1, seed=5) / "s00.h5", tmp_path)
    assert "different file" in histograph.index_add(archive, other).failures[0].cause
    assert dump(archive) == before


def test_add_correct_and_remove_without_retraining_and_refit_with(archive, new, tmp_path):
    query = new / "n04.h5"
    before = hits(archive, query)
    histograph.index_add(archive, new / "n05.h5", labels=new / "labels.csv")
    assert ids(archive, query, where={"id": "n05"}) == ["n05"]
    (tmp_path / "fix.csv").write_text("slide_id,label\nn05,1")
    assert histograph.index_add(archive, new / "n05.h5", labels=tmp_path / "fix.csv").updated == ["n05"]
    assert [(hit.label, hit.patient) for hit in hits(archive, query, where={"id": "n05"})] == [("1", "np2")]
    result = histograph.index_remove(archive, ["n05.h5", "absent"])
    assert (result.removed, len(result.failures)) == (["n05"], 1)
    assert hits(archive, query) == before
    histograph.index_remove(archive, before[0].id)
    assert before[0].id not in ids(archive, query, k=40, level="tile")
    level = histograph.index_refit(archive, method="standardised").levels["slide"]
    assert (level.fitted_on, level.choice.method, len(list(archive.glob("*.faiss")))) == (35, "standardised", 3)


def test_an_archive_that_grows_one_by_one_is_fitted_once_it_can_be(bags, tmp_path):
    files = sorted(bags.glob("*.h5"))
    histograph.index_add(tmp_path, files[0], labels=bags / "labels.csv")
    assert ids(tmp_path, files[5]) == ["s00"]
    histograph.index_add(tmp_path, files[1:], labels=bags / "labels.csv")
    assert histograph.index_info(tmp_path).levels["slide"].fitted_on == 36


def test_a_lost_or_damaged_index_is_rebuilt(archive, new):
    before = [hits(archive, new / "n00.h5", level=level) for level in ("slide", "tile")]
    next(archive.glob("index-slide-*")).unlink()
    next(archive.glob("index-tile-*")).write_bytes(b"damaged")
    assert [hits(archive, new / "n00.h5", level=level) for level in ("slide", "tile")] == before


def test_the_approximate_index_finds_what_the_exact_one_does(archive, new, monkeypatch):
    def found():
        filters = ({}, {"site": "B"}, {"id": "s09"})
        return [ids(archive, new / "n02.h5", level="tile", region=(0, 0, 9, 9), where=where) for where in filters]

    exact = found()
    monkeypatch.setattr(index, "EXACT_UP_TO", 300)
    assert not histograph.index_refit(archive).levels["tile"].exact
    assert found() == exact
    histograph.index_remove(archive, "s09")
    assert found()[2] == []


def test_searches_see_the_old_archive_during_an_add(archive, new):
    before = hits(archive, new / "n04.h5")
    with edit_archive(archive) as editor:
        editor.add(read_bag(new / "n05.h5"), Case("2", "np2"))
        editor.finish()
        assert hits(archive, new / "n04.h5") == before
        assert ids(archive, new / "n04.h5", where={"id": "n05"}) == []
    assert ids(archive, new / "n04.h5", where={"id": "n05"}) == ["n05"]


KILLED = """
import os, shutil, sys, torch, histograph
from histograph.workflows import archiving
torch.set_num_threads(1)
archive, new, copies = sys.argv[1:]

def trace(frame, event, _):
    global calls
    if event == "call" and "histograph" in frame.f_code.co_filename:
        calls += 1
        if calls == fatal:
            os._exit(9)

def add_in_a_child(name, at):
    global calls, fatal
    calls, fatal = 0, at
    shutil.copytree(archive, f"{copies}/{name}")
    if (child := os.fork()) == 0:
        sys.settrace(trace)
        histograph.index_add(f"{copies}/{name}", new, labels=f"{new}/labels.csv")
        open(f"{copies}/calls", "w").write(str(calls))
        os._exit(0)
    os.waitpid(child, 0)

add_in_a_child("whole", -1)
total = int(open(f"{copies}/calls").read())
for at in {*range(total // 8, total, total // 8), total - 12, total - 1}:
    add_in_a_child(f"killed-{at}", at)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_kill_leaves_the_archive_as_before_or_as_after(built, new, tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, built, new, tmp_path], check=True, timeout=240)
    states = {
        36: hits(built, new / "n04.h5", include_own=True),
        42: hits(tmp_path / "whole", new / "n04.h5", include_own=True),
    }
    killed = list(tmp_path.glob("killed-*"))
    assert len(killed) >= 8
    for archive in killed:
        assert hits(archive, new / "n04.h5", include_own=True) == states[histograph.index_info(archive).cases]
        histograph.index_add(archive, new, labels=new / "labels.csv")
        assert hits(archive, new / "n04.h5", include_own=True) == states[42]


def test_a_search_does_not_import_pytorch(bags, new, tmp_path):
    histograph.index_add(tmp_path, bags, labels=bags / "labels.csv", method="labelled")
    program = (
        "import sys, histograph; assert histograph.search(*sys.argv[1:]).answers; sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path, new / "n00.h5"], check=True)


def test_clear_errors(archive, bags, tmp_path):
    with pytest.raises(InputError, match="not an archive"):
        histograph.search(tmp_path / "nowhere", bags)
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["features"] = np.ones((3, 12))
        file["features"].attrs["encoder"] = "uni"
    assert "encoder trident:uni" in histograph.search(archive, tmp_path / "other.h5").failures[0].cause
    assert "encoder trident:uni" in histograph.index_add(archive, tmp_path / "other.h5").failures[0].cause
    histograph.index_remove(archive, [path.name for path in bags.glob("*.h5")])
    with pytest.raises(InputError, match="empty"):
        histograph.search(archive, bags)
    (archive / "archive.sqlite").write_bytes(b"not a database" * 99)
    with pytest.raises(InputError, match=r"archive\.sqlite"):
        histograph.index_info(archive)


def test_predict_lists_regions_like_the_tiles_that_drove_the_grade(built, bags, new, tmp_path):
    histograph.train(bags, labels=bags / "labels.csv", out=tmp_path / "m", folds=2, epochs=1)
    histograph.predict(tmp_path / "m", new / "n04.h5", out=tmp_path / "p", archive=built)
    rows = read_csv(tmp_path / "p" / "similar.csv")
    assert (len(rows), rows[0]["query_x"], rows[0]["x"], rows[0]["label"], rows[0]["level"]) == (
        9,
        "0",
        "0",
        "2",
        "tile",
    )
    assert (tmp_path / "p" / "similar" / "n04.png").exists()


def test_a_region_of_a_slide_finds_annotated_regions(tmp_path, tiny):
    for number in range(4):
        pixels = np.hstack([stained(960, 960, PINK, number), stained(960, 1280, PURPLE, number)])
        write_pyramid(tmp_path / "in" / f"{number}.tiff", pixels, 0.5)
    (tmp_path / "labels.csv").write_text("slide_id,label\n" + "".join(f"{n},cancer\n" for n in range(4)))
    histograph.index_add(tmp_path / "a", tmp_path / "in", labels=tmp_path / "labels.csv", encoder=tiny)
    ring = [[0, 0], [960, 0], [960, 960], [0, 960], [0, 0]]
    outline = {
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"classification": {"name": "Stroma"}},
    }
    (tmp_path / "1.tiff.geojson").write_text(json.dumps([outline]))
    assert histograph.index_add(tmp_path / "a", tmp_path / "in", annotations=tmp_path).updated == ["1"]

    query = tmp_path / "in" / "0.tiff"
    left = hits(tmp_path / "a", query, region=(10, 10, 900, 900), picture=tmp_path / "hits.png")
    assert sorted((hit.id, hit.label, hit.label_of, hit.box.x) for hit in left) == [
        ("1", "Stroma", "region", 0),
        ("2", "cancer", "slide", 0),
        ("3", "cancer", "slide", 0),
    ]
    assert all(
        hit.box.x >= 960 and hit.label_of == "slide" for hit in hits(tmp_path / "a", query, region=(1300, 0, 320, 320))
    )
    assert ids(tmp_path / "a", query, level="region", where={"label": "stroma"}) == ["1"]
    assert np.abs(np.asarray(Image.open(tmp_path / "hits.png"))[30:200, 260:420].mean(axis=(0, 1)) - PINK).max() < 5
    assert "outside" in histograph.search(tmp_path / "a", query, region=(9000, 0, 9, 9)).failures[0].cause
    assert "another --slide-mpp" in histograph.index_add(tmp_path / "a", query, slide_mpp=0.4).failures[0].cause
    with pytest.raises(UsageError, match=r"mpp 0\.625"):
        histograph.index_add(tmp_path / "a", query, mpp=0.5)


def test_images_in_class_folders_are_archived_and_searched(tmp_path, tiny):
    for number in range(6):
        image_file(
            tmp_path / "in" / ("pink", "purple")[number % 2] / f"{number}.png", number, (PINK, PURPLE)[number % 2]
        )
    histograph.index_add(tmp_path / "a", tmp_path / "in", encoder=tiny)
    (tmp_path / "broken.png").write_text("?")
    result = histograph.search(
        tmp_path / "a", [image_file(tmp_path / "q.jpg", 9, PURPLE), tmp_path / "broken.png"], k=3
    )
    assert [(hit.label, hit.label_of) for hit in result.answers[0].hits] == [("purple", "region")] * 3
    assert "broken.png" in result.failures[0].source


def test_evaluation_reads_breakhis_names_and_labels_its_protocol(tmp_path, tiny):
    for patient in range(8):
        for power in (40, 100):
            name = f"SOB_{('B_A', 'M_DC')[patient % 2]}-14-{100 + patient}AB-{power}-001.png"
            image_file(tmp_path / "in" / name, patient + power, (PINK, PURPLE)[patient % 2], side=256)
    options = {"out": tmp_path / "out", "encoder": [tiny], "folds": 4, "k": 3}
    results = histograph.index_evaluate(tmp_path / "in", method=["nearest", "default"], **options).results
    assert [(r.method, r.magnification, r.map, r.mmv) for r in results[:3]] == [
        ("nearest", m, 1, 1) for m in ("40X", "100X", "mean")
    ]
    assert (results[0].subtype_map, results[0].protocol, len(results)) == (1, "4 folds by patient", 6)
    assert {path.name for path in (tmp_path / "out" / "figures").glob("*.png")} == {"gallery.png", "embeddings.png"}
    histograph.index_evaluate(tmp_path / "in", method="nearest", split="image", transductive=True, **options)
    assert all(
        "both sides" in row["protocol"] and "transductive" in row["protocol"]
        for row in read_csv(tmp_path / "out/results.csv")
    )


def test_folders_never_overrule_a_stored_label_and_a_wished_for_scale_is_not_recorded(tmp_path, tiny):
    for number in range(4):
        image_file(tmp_path / "in" / f"batch{number // 2}" / f"{number}.png", number)
    (tmp_path / "labels.csv").write_text("slide_id,label\n0,x\n1,y\n2,x\n3,batch1")
    histograph.index_add(tmp_path / "a", tmp_path / "in", labels=tmp_path / "labels.csv", encoder=tiny, mpp=0.5)
    assert len(histograph.index_add(tmp_path / "a", tmp_path / "in").unchanged) == 4
    info = histograph.index_info(tmp_path / "a")
    assert (info.labels, info.recipe.mpp) == ({"batch1": 1, "x": 2, "y": 1}, None)


def test_class_folders_may_repeat_names_and_slide_folders_may_hold_their_features(tmp_path, tiny):
    for number in range(4):
        image_file(tmp_path / "in" / "ab"[number // 2] / f"{number % 2}.png", number)
    assert histograph.index_add(tmp_path / "one", tmp_path / "in", encoder=tiny).added == ["a_0", "a_1", "b_0", "b_1"]
    histograph.extract(tmp_path / "in/a", out=tmp_path / "in/a/features", encoder=tiny)
    assert histograph.index_add(tmp_path / "two", tmp_path / "in/a", encoder=tiny).added == ["0", "1"]


def test_the_patient_in_a_file_name_is_left_out_whatever_the_table_calls_them(tmp_path):
    names = ["TCGA-AA-0000-DX1", "TCGA-AA-0000-DX2", "biopsy", "TCGA-AA-0001-DX1"]
    for number, name in enumerate(names):
        np.save(tmp_path / f"{name}.npy", np.full((2, 3), number))
    (tmp_path / "l.csv").write_text(
        "slide_id,case_id,label\n" + "".join(f"{n},p{i // 3},x\n" for i, n in enumerate(names))
    )
    histograph.index_add(tmp_path / "a", [tmp_path / f"{name}.npy" for name in names[1:]], labels=tmp_path / "l.csv")
    assert ids(tmp_path / "a", tmp_path / f"{names[0]}.npy") == [names[3]]


def test_an_archive_begun_with_one_large_slide_learns_what_is_close(bags, tmp_path):
    np.save(tmp_path / "first.npy", np.random.default_rng(0).normal(size=(50, 12)))
    np.save(tmp_path / "odd.npy", np.full((5, 12), 50.0))
    histograph.index_add(tmp_path / "a", tmp_path / "first.npy")
    histograph.index_add(tmp_path / "a", sorted(bags.glob("*.h5"))[:7])
    assert histograph.search(tmp_path / "a", tmp_path / "odd.npy", level="tile").answers[0].close_match is False
