"""No command replaces or deletes one of its inputs, or a file that Histograph did not write."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from making import PINK, PURPLE, slide_file
from PIL import Image

import histograph
from histograph.cli import main
from histograph.cli.summaries import SUMMARIES
from histograph.robustness.hardening import student

LABELS, NEW = "--labels labels.csv", "new --labels labels.csv"
COMMANDS = {
    "inspect": [f"inspect {NEW} --duplicates pairs.csv --encoder encoder --out OUT/table.csv"],
    "compare_encoders": [
        f"encoders compare slides {LABELS} --encoder encoder --runtime reference --out OUT/depths.csv"
    ],
    "extract": ["extract new --mask masks --encoder encoder --out OUT"],
    "export": ["export features/0.h5 --to clam --out OUT", "export model features/0.h5 --to shareable --out OUT"],
    "train": [
        f"train features {LABELS} --model mean --folds 2 --epochs 1 --out OUT",
        f"train features {LABELS} --model mean --folds 2 --epochs 1 --out made --results OUT",
    ],
    "predict": ["predict model new/10.tiff --archive archive --out OUT"],
    "evaluate": [f"evaluate model {NEW} --out OUT"],
    "index_add": [f"index add OUT features/0.h5 {LABELS}"],
    "index_evaluate": [f"index evaluate features {LABELS} --method nearest --folds 2 --out OUT"],
    "search": [
        "search archive new/10.tiff features/0.h5 --out OUT/hits.csv",
        "search archive new/10.tiff --picture OUT/hits.png",
    ],
    "attack": ["attack model new/10.tiff --attack noise --out OUT"],
    "audit": [f"audit model {NEW} --attack feature-noise@1 --out OUT"],
    "compare": [
        f"compare features {LABELS} --model mean --attack feature-noise --share 0.5 --seeds 1 --epochs 1 --out OUT"
    ],
    "harden": [f"harden slides {LABELS} --encoder encoder --teacher none --model mean --runtime reference --out OUT"],
    "keygen": ["keygen --out OUT/key"],
    "seal": ["seal OUT --key key"],
}
WRITE_NOTHING_NEW = {"list_encoders", "list_attacks", "verify", "index_info", "index_remove", "index_refit"}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("inputs")
    shutil.copytree(tiny, root / "encoder")
    (root / "masks").mkdir()
    for n in range(12):
        slide_file(root / ("slides" if n < 10 else "new") / f"{n}.tiff", n, colour=(PINK, PURPLE)[n % 2])
        Image.new("L", (40, 30), 1).save(root / "masks" / f"{n}.png")
    (root / "labels.csv").write_text("id,label\n" + "".join(f"{n},{('benign', 'tumour')[n % 2]}\n" for n in range(12)))
    (root / "pairs.csv").write_text("10,11\n")
    histograph.extract(root / "slides", out=root / "features", encoder=tiny)
    histograph.train(root / "features", labels=root / "labels.csv", out=root / "model", model="mean", folds=2, epochs=1)
    histograph.index_add(root / "archive", root / "features", labels=root / "labels.csv")
    histograph.keygen(out=root / "key")
    return root


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def run_and_compare(arguments):
    """Then take away what it added."""
    before, folders = contents("."), set(Path().rglob("*"))
    status = main([*arguments, "--quiet"])
    after = contents(".")
    assert [path for path in before if after.get(path) != before[path]] == [], arguments
    for path in sorted(set(Path().rglob("*")) - folders, reverse=True):
        path.rmdir() if path.is_dir() else path.unlink()
    return status, sorted(after.keys() - before.keys())


def test_every_command_is_covered():
    assert {*COMMANDS, *WRITE_NOTHING_NEW, "demo", "serve"} == SUMMARIES.keys()


@pytest.mark.parametrize("command", [command for commands in COMMANDS.values() for command in commands])
def test_each_output_aimed_at_each_input_and_at_foreign_files(prepared, tmp_path, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "root"))
    monkeypatch.setattr(student, "Progress", lambda seconds, real=student.Progress: real(0.05))
    words = command.split()
    place = next(index for index, word in enumerate(words) if word.startswith("OUT"))
    Path("OUT").mkdir(), Path("OUT/notes.txt").write_text("mine")
    status, written = run_and_compare(words)
    visible = [path for path in written if path.parts[0] == "OUT" and not any(part[0] == "." for part in path.parts)]
    assert status == 0 and visible

    named = [Path(word) for word in words[1:] if Path(word).exists() and word != "OUT"]
    targets = [*named, *(min(path.glob("[!.]*.*")) for path in named if path.is_dir()), Path()]
    Path("link").symlink_to([*named, "labels.csv"][0])
    for target in [*targets, Path("link")]:
        status, _ = run_and_compare([*words[:place], str(target), *words[place + 1 :]])
        assert status != 0 or target.is_dir() or words[0] == "seal", target

    visible = [path for path in visible if path.suffix != ".faiss"]  # their names are random, so no user's file has one
    kinds = {(path.parent, path.suffix if path.parent.name != "OUT" else path.name): path for path in visible}
    hidden = [Path("OUT", name) for name in (".progress/a", ".incoming/a", "index-my-own.faiss")]
    for planted in [*([path] for path in kinds.values()), [Path("OUT/.lock")], hidden]:
        shutil.rmtree("OUT")
        for path in planted:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("mine")
        run_and_compare(words)


def test_a_result_is_replaced_only_by_its_own_command_and_only_while_unedited(prepared, tmp_path):
    query, archive, table = prepared / "features/0.h5", prepared / "archive", tmp_path / "hits.csv"
    histograph.search(archive, query, out=table, k=1), histograph.search(archive, query, out=table, k=2)
    assert len(table.read_text().splitlines()) == 3
    with pytest.raises(histograph.InputError, match=r"hits\.csv: would be overwritten"):
        histograph.inspect(query, out=table)
    table.write_text(table.read_text() + "my note")
    with pytest.raises(histograph.InputError, match="changed since"):
        histograph.search(archive, query, out=table)
    histograph.search(archive, prepared / "new/10.tiff", picture=tmp_path / "own.png")
    with pytest.raises(histograph.InputError, match="is an input"):
        histograph.search(archive, tmp_path / "own.png", picture=tmp_path / "own.png")


def test_a_users_database_is_not_made_an_archive(prepared, tmp_path):
    with closing(sqlite3.connect(tmp_path / "archive.sqlite")) as connection:
        connection.execute("CREATE TABLE mine (a)")
    before = (tmp_path / "archive.sqlite").read_bytes()
    with pytest.raises(histograph.InputError, match="did not write"):
        histograph.index_add(tmp_path, prepared / "features")
    assert (tmp_path / "archive.sqlite").read_bytes() == before


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("labels.csv").write_text("mine")
    assert run_and_compare(["demo", "."]) == (1, [])
