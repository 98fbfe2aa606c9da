import os
import shutil
import stat
import subprocess
import sys
from functools import partial

import h5py
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from making import PINK, PURPLE, graded_bags, image_file, read_csv

import histograph
from histograph import InputError
from histograph.cli import main
from histograph.workflows.sealed_inputs import keep_sealed


@pytest.fixture
def keys(tmp_path):
    return histograph.keygen(out=tmp_path / "keys" / "lab")


@pytest.fixture
def sealed(tmp_path, keys):
    folder = tmp_path / "cohort"
    (folder / "Präparate").mkdir(parents=True)
    for name in ("labels.csv", "Präparate/a.svs", "Präparate/b.svs"):
        (folder / name).write_text(name[-5:])
    histograph.seal(folder, key=keys.private)
    return folder


def is_caught(path, keys):
    try:
        return bool(histograph.verify(path, key=keys.public).failures)
    except InputError:
        return True


def test_every_one_byte_change_is_caught_in_the_files_and_in_the_seal(sealed, keys):
    for file in [path for path in sealed.rglob("*") if path.is_file()]:
        original = file.read_bytes()
        for place in range(len(original)):
            for flip in (0x01, 0x20):  # the second turns a letter into its capital
                file.write_bytes(original[:place] + bytes([original[place] ^ flip]) + original[place + 1 :])
                assert is_caught(sealed, keys), (file, place)
        file.write_bytes(original + b"\n")
        assert is_caught(sealed, keys)
        file.write_bytes(original)
    assert not is_caught(sealed, keys)


def test_verify_names_each_file_changed_missing_or_added(sealed, keys, capsys):
    (sealed / "labels.csv").write_text("other")
    (sealed / "Präparate/a.svs").rename(sealed / "Präparate/.hidden")
    (sealed / ".lock").touch()
    found = histograph.verify(sealed, key=keys.public)
    assert (found.changed, found.missing) == ([sealed / "labels.csv"], [sealed / "Präparate/a.svs"])
    assert (found.added, found.intact) == ([sealed / "Präparate/.hidden"], 1)
    assert main(["verify", str(sealed), "--key", str(keys.public)]) == 1
    assert "labels.csv: has changed" in capsys.readouterr().err
    assert main(["verify", str(sealed / "Präparate/../Präparate/b.svs"), "--key", str(keys.public)]) == 0


def test_only_the_given_key_is_trusted(sealed, keys, tmp_path):
    (sealed / "Präparate/a.svs").write_text("forged")
    forger = histograph.keygen(out=tmp_path / "forger")
    histograph.seal(sealed / "Präparate", key=forger.private)
    with pytest.raises(InputError, match="not signed with this key"):
        histograph.verify(sealed / "Präparate/a.svs", key=keys.public)
    with pytest.raises(InputError, match="public key"):
        histograph.verify(sealed, key=keys.private)
    (sealed / "histograph.seal").unlink()
    with pytest.raises(InputError, match="no seal"):
        histograph.verify(sealed, key=keys.public)


def test_a_seal_moves_with_its_folder_and_covers_what_links_lead_to(sealed, keys, tmp_path):
    (tmp_path / "far.svs").write_text("far")
    (sealed / "link.svs").symlink_to(tmp_path / "far.svs")
    (sealed / "loop").symlink_to(".")
    assert histograph.seal(sealed, key=keys.private).files == 4
    moved = sealed.rename(tmp_path / "moved")
    assert not is_caught(moved, keys)
    (tmp_path / "far.svs").unlink()
    os.mkfifo(tmp_path / "far.svs")
    assert histograph.verify(moved, key=keys.public).changed == [moved / "link.svs"]


def test_the_private_key_is_the_owners_alone_and_never_overwritten_or_sealed(keys):
    assert stat.S_IMODE(keys.private.stat().st_mode) == 0o600
    with pytest.raises(InputError, match="never overwritten"):
        histograph.keygen(out=keys.private)
    with pytest.raises(InputError, match="Move the key"):
        histograph.seal(keys.private.parent, key=keys.private)


def test_the_format_is_as_documented(sealed, keys):
    signature, content = (sealed / "histograph.seal").read_bytes().split(b"\n", 1)
    load_pem_public_key(keys.public.read_bytes()).verify(
        bytes.fromhex(signature.decode()), b"Histograph seal\n" + content
    )
    (sealed / "abc").write_text("abc")
    seal = histograph.seal(sealed / "abc", key=keys.private).seal
    assert b'"abc": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"' in seal.read_bytes()


def test_verify_imports_nothing_heavy(sealed, keys):
    call = [sys.executable, "-X", "importtime", "-m", "histograph", "verify", sealed, "--key", keys.public]
    assert "numpy" not in subprocess.run(call, capture_output=True, text=True, check=True).stderr


def test_train_and_predict_refuse_what_does_not_verify(tmp_path, keys):
    old, new, model = graded_bags(tmp_path / "old", 12), graded_bags(tmp_path / "new", 4, prefix="n"), tmp_path / "m"
    histograph.seal(old, key=keys.private), histograph.seal(new, key=keys.private)
    call = {"labels": old / "labels.csv", "out": model, "folds": 2, "epochs": 1, "key": keys.public}
    histograph.train(old, **call)
    with pytest.raises(InputError, match="no seal"):
        histograph.predict(model, new, out=tmp_path / "p", key=keys.public)
    histograph.seal(model, key=keys.private)

    shutil.copy(new / "n00.h5", new / "n01.h5"), shutil.move(new / "n02.h5", new / "n09.h5")
    result = histograph.predict(
        model, [new, tmp_path / "old/s00.h5"], out=tmp_path / "p", key=keys.public, heatmaps=False
    )
    assert [row["slide_id"] for row in read_csv(tmp_path / "p/predictions.csv")] == ["n00", "n03", "s00"]
    assert [failure.source[-6:] for failure in result.failures] == ["n01.h5", "n02.h5", "n09.h5"]
    (old / "labels.csv").write_text((old / "labels.csv").read_text().replace("A,0", "A,1", 1))
    with pytest.raises(InputError, match=r"labels\.csv: has changed"):
        histograph.train(list(old.glob("*.h5")), **call)


def test_predict_with_a_key_trusts_no_features_from_an_earlier_run(tmp_path, keys, tiny):
    for number in range(6):
        image_file(tmp_path / f"in/{number}.png", number, (PINK, PURPLE)[number % 2], side=256)
    (tmp_path / "labels.csv").write_text("id,label\n" + "\n".join(f"{n},{n % 2}" for n in range(6)))
    histograph.extract(tmp_path / "in", out=tmp_path / "p/features", encoder=tiny)
    histograph.train(tmp_path / "p/features", labels=tmp_path / "labels.csv", out=tmp_path / "m", folds=2, epochs=1)
    histograph.seal(tmp_path / "in", key=keys.private), histograph.seal(tmp_path / "m", key=keys.private)
    call = partial(histograph.predict, tmp_path / "m", tmp_path / "in/0.png", out=tmp_path / "p", heatmaps=False)
    clean = call().predictions
    with h5py.File(tmp_path / "p/features/0.h5", "r+") as file:
        file["features"][:] += 1
    assert call(key=keys.public).predictions == clean != call().predictions


def test_a_slide_of_several_files_is_refused_when_one_is_missing(tmp_path, keys):
    (tmp_path / "in/x").mkdir(parents=True)
    for name in ("x.mrxs", "x/0.dat", "x/1.dat"):
        (tmp_path / "in" / name).write_text(name)
    histograph.seal(tmp_path / "in", key=keys.private)
    slides = {"x": tmp_path / "in/x.mrxs"}
    assert keep_sealed(keys.public, slides.values(), slides) == (slides, [])
    (tmp_path / "in/x/1.dat").unlink()
    kept, (failure,) = keep_sealed(keys.public, slides.values(), slides)
    assert not kept
    assert "1.dat" in failure.cause
