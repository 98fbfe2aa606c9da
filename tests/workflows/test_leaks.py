import shutil

import h5py
import numpy as np
import pytest
from making import graded_bags, image_file, read_csv, slide_file

import histograph
from histograph import InputError
from histograph.cli import main
from histograph.cohort.known_duplicates import read_known_duplicates
from histograph.cohort.likely_duplicates import likely_duplicates
from histograph.features.reading import read_bag


@pytest.fixture
def bags(tmp_path):
    """Without patients. Each slide has a look of its own, and s30 to s32 are other sections of s00 to s02."""
    rng, folder = np.random.default_rng(0), tmp_path / "bags"
    folder.mkdir()
    looks = rng.normal(size=(30, 64))
    for number in range(33):
        np.save(folder / f"s{number:02}.npy", looks[number % 30] + rng.normal(size=(20, 64)))
    (folder / "labels.csv").write_text("slide_id,label\n" + "".join(f"s{n:02},{'ab'[n % 2]}\n" for n in range(33)))
    return folder


def train(bags, out, **options):
    result = histograph.train(bags, labels=bags / "labels.csv", out=out, model="mean", epochs=1, **options)
    return result, {row["slide_id"]: int(row["fold"]) for row in read_csv(result.results / "cross_validation.csv")}


def split_file(path, **parts):
    """As pandas writes ragged columns."""
    rows = [[number, *(ids[number] if number < len(ids) else "" for ids in parts.values())] for number in range(40)]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in [["", *parts], *rows] if any(row[1:])))
    return path


def names(*numbers):
    return [f"s{number:02}" for number in numbers]


@pytest.mark.parametrize("seed", range(3))
def test_likely_and_listed_duplicates_stay_in_one_fold(bags, tmp_path, seed):
    (tmp_path / "pairs.csv").write_text(",0,1\n0,s05,absent\n1,S08.svs,absent\n2,s10,s11\n3,s12,s11\n")
    result, fold_of = train(bags, tmp_path / "m", duplicates=tmp_path / "pairs.csv", seed=seed)
    assert result.likely_duplicates == [("s00", "s30"), ("s01", "s31"), ("s02", "s32")]
    for group in [*result.likely_duplicates, ("s05", "s08"), ("s10", "s11", "s12")]:
        assert len({fold_of[name] for name in group}) == 1


def test_known_patients_are_not_chained_by_slides_that_look_alike(bags, tmp_path):
    (bags / "labels.csv").write_text("id,patient,label\n" + "".join(f"s{n:02},{n // 3},{n % 2}\n" for n in range(33)))
    result, _ = train(bags, tmp_path / "m")
    assert (len(result.likely_duplicates), result.metrics.patients) == (3, 11)


def test_slides_of_one_class_are_not_duplicates_however_alike():
    rng = np.random.default_rng(0)
    assert likely_duplicates((20 * rng.normal(size=(4, 1, 64)) + rng.normal(size=(4, 10, 64))).reshape(40, 64)) == []
    assert likely_duplicates(np.ones((20, 8), np.float32)) == []


@pytest.mark.parametrize(
    "text", ["1,2\n3,4\n", "1,2,\n5,3,4\n", "a;b;similarity\n1;2;1\n3;4;0.9\n", ",0,1\n0,1,2\n1,3,4\n2,9,8\n"]
)
def test_a_list_of_pairs_needs_no_particular_header(tmp_path, text):
    (tmp_path / "pairs.csv").write_text(text)
    groups = read_known_duplicates(tmp_path / "pairs.csv", "012345")
    assert groups["1"] == groups["2"] != groups["3"] == groups["4"]
    assert "0" not in groups
    with pytest.raises(InputError, match="no two columns"):
        read_known_duplicates(tmp_path / "pairs.csv", "xy")


def test_pandas_own_list_loads(data):
    ids = [row["image_id"] for row in read_csv(data / "panda/train.csv")]
    groups = read_known_duplicates(data / "panda/near_duplicates.csv", ids)
    assert set(groups) <= set(ids)
    assert all(groups[row["0"]] == groups[row["1"]] for row in read_csv(data / "panda/near_duplicates.csv"))


@pytest.mark.parametrize("by_file", [False, True])
def test_given_splits_decide_what_trains_stops_and_tests(bags, tmp_path, monkeypatch, by_file):
    from histograph.grading import fitting

    tasks, real = [], fitting.Task
    monkeypatch.setattr(fitting, "Task", lambda *given: tasks.append(real(*given)) or tasks[-1])
    folder = tmp_path / "splits"
    split_file(folder / "splits_0.csv", train=names(*range(10, 20), 30), val=names(20, 21), test=names(0, 3, 4))
    (folder / "splits_0_descriptor.csv").write_text(",train,val,test\na,5,1,2\n")
    rows = "".join(f"s{n:02},{n < 18},False,{n >= 18}\n" for n in (*range(10, 20), 4))
    (folder / "splits_1.csv").write_text(f",train,val,test\n{rows}")
    result, fold_of = train(bags, tmp_path / "m", splits=sorted(folder.iterdir()) if by_file else folder)
    assert fold_of == {"s00": 0, "s03": 0, "s04": 0, "s18": 1, "s19": 1}
    assert result.metrics.slides == len(read_csv(tmp_path / "m-results/cross_validation.csv")) == 5
    used = names(0, 3, 4, *range(10, 22), 30)
    assert [used[row] for row in tasks[0].train] == names(*range(10, 20))  # s30 is a duplicate of s00
    assert [used[row] for row in tasks[0].validation] == names(20, 21)


def test_numbers_that_pandas_spoilt_in_a_split_still_name_their_slides(tmp_path):
    from histograph.cohort.given_splits import read_splits

    (split,) = read_splits(split_file(tmp_path / "a.csv", train=[7, 8], test=["9.0"]), ["007", "008", "009"])
    assert split.part_of == {"007": "train", "008": "train", "009": "test"}


@pytest.mark.parametrize(
    ("test", "message"),
    [([1], "patient sp0 under train.*s00.*under test.*s01"), ([0], "row 2 has s00"), ([99], "under test")],
)
def test_a_split_that_leaks_or_is_empty_is_refused(tmp_path, test, message):
    split = split_file(tmp_path / "a.csv", train=names(0, *range(2, 12)), test=names(*test))
    with pytest.raises(InputError, match=message):
        train(graded_bags(tmp_path / "bags", 12), tmp_path / "m", splits=split)


def test_inspect_foretells_an_extraction(tmp_path, tiny, capsys):
    folder = tmp_path / "in"
    for number, (name, mpp) in enumerate({"a": 0.5, "b": 0.25, "unscaled": None}.items()):
        slide_file(folder / f"{name}.tiff", number, mpp)
    shutil.copy(folder / "a.tiff", folder / "copy.tiff"), image_file(folder / "c.png")
    (tmp_path / "labels.csv").write_text("slide_id,label\na,x\ncopy,y\nb,x\nc,\ngone,y\n")
    found = histograph.inspect(folder, labels=tmp_path / "labels.csv", encoder=tiny, out=tmp_path / "files.csv")
    done = histograph.extract(folder, out=tmp_path / "f", encoder=tiny)
    assert (found.failures, found.expected.tiles) == (done.failures, done.tiles)
    assert {f.id: f.tiles for f in found.files} == {
        name: len(read_bag(done.file(name)).coords) for name in done.extracted
    }
    assert 128 * 288 <= 1e6 * found.files[0].tissue_mm2 <= (128 + 64) * (288 + 64)  # µm², with a margin of detection
    written = sum(path.stat().st_size for path in (tmp_path / "f").rglob("*.*"))
    assert written <= found.expected.disk_bytes <= written + 500_000
    labelling = found.labelling
    assert (labelling.counts, labelling.without_label, labelling.without_file) == (
        {"x": 2, "y": 1},
        ["c", "unscaled"],
        ["gone"],
    )
    assert found.duplicates == labelling.duplicates_that_disagree == [["a", "copy"]]
    assert [row["format"] for row in read_csv(tmp_path / "files.csv")] == ["generic-tiff"] * 2 + [
        "plain PNG",
        "generic-tiff",
    ]
    assert main(["inspect", str(folder), "--encoder", tiny, "--sample", "2"]) == 1
    assert "0.25 (1), 0.50 (2), unknown (1)" in capsys.readouterr().out


def test_inspect_warns_of_labels_that_training_would_refuse(bags, caplog):
    (bags / "labels.csv").write_text("id,isup\ns00,3a\n" + "".join(f"s{n:02},{n % 3}\n" for n in range(1, 33)))
    assert histograph.inspect(bags, labels=bags / "labels.csv").failures == []
    assert "row 2 has '3a'" in caplog.text


def test_inspect_finds_duplicates_and_odd_files_among_features(bags):
    with h5py.File(bags / "odd.h5", "w") as file:
        file["features"] = np.ones((3, 5))
    found = histograph.inspect(bags)
    assert found.duplicates == [["s00", "s30"], ["s01", "s31"], ["s02", "s32"]]
    assert [(failure.source, "width 5" in failure.cause) for failure in found.failures] == [
        (str(bags / "odd.h5"), True)
    ]
