import hashlib
import json
import os
import shutil
import stat
import subprocess
import sys
from functools import partial
from pathlib import Path

import h5py
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from making import PINK, PURPLE, graded_bags, image_file, read_csv

import histograph
from histograph import InputError, UsageError
from histograph.cli import main
from histograph.robustness.keys import read_private_key
from histograph.workflows.sealed_inputs import keep_sealed, require_sealed

STORED = Path(__file__).parents[1] / "stored"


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
    (tmp_path / "moved").mkdir()
    moved = sealed.rename(tmp_path / "moved/cohort")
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
    assert json.loads(content).items() >= {"format_version": 2, "name": "cohort"}.items()
    assert os.fsencode(sealed.parent.name) not in content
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


def sealed_folder(folder, keys, text, **named):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "a.svs").write_text(text)
    histograph.seal(folder, key=keys.private, **named)
    return folder


def swap(first, second):
    aside = first.rename(first.with_name("aside"))
    second.rename(first), aside.rename(second)


def assert_refused(folder, keys, cause):
    """By `verify`, and by both checks of a run with `--key`."""
    for path in (folder, folder / "a.svs"):
        with pytest.raises(InputError, match=cause):
            histograph.verify(path, key=keys.public)
        with pytest.raises(InputError, match=cause):
            require_sealed(keys.public, [path])
        kept, (failure,) = keep_sealed(keys.public, [path], {"a": folder / "a.svs"})
        assert not kept
        assert cause in failure.cause


def test_a_folder_swapped_for_another_or_for_a_link_to_it_is_refused(tmp_path, keys):
    new, old = (sealed_folder(tmp_path / name, keys, name) for name in ("new", "old"))
    swap(new, old)
    assert_refused(new, keys, "was sealed as 'old'")
    shutil.rmtree(old)
    new.rename(old), new.symlink_to(old)
    assert_refused(new, keys, "was sealed as 'old'")
    assert not is_caught(old, keys)


def test_a_dot_a_link_of_the_same_name_and_another_spelling_of_an_accent_verify(tmp_path, keys, monkeypatch):
    monkeypatch.chdir(folder := sealed_folder(tmp_path / "caf\u00e9", keys, "a"))
    assert histograph.seal(".", key=keys.private).name == folder.name
    (tmp_path / "links").mkdir(), (tmp_path / "links" / folder.name).symlink_to(folder)
    copy = shutil.copytree(folder, tmp_path / "copies/cafe\u0301")
    for path in (".", "a.svs", f"../{folder.name}/", tmp_path / "links" / folder.name, copy):
        assert histograph.verify(path, key=keys.public).intact == 1


def test_a_longer_name_tells_folders_of_one_name_apart_and_outlasts_sealing_again(tmp_path, keys):
    a, b = (sealed_folder(tmp_path / name, keys, name, name=name) for name in ("site-a/slides", "site-b/slides"))
    assert histograph.seal(b, key=keys.private).name == "site-b/slides"
    assert not is_caught(a, keys)
    for wrong in ("site-b/slides", "a/slides", str(a), "", ".", "../slides"):
        with pytest.raises(UsageError, match="such as 'site-a/slides'"):
            histograph.seal(a, key=keys.private, name=wrong)
    swap(a, b)
    assert_refused(a, keys, "was sealed as 'site-b/slides'")


@pytest.mark.parametrize("name", ["cohort", "cohort.csv"])
def test_what_was_renamed_is_checked_under_its_old_name_and_sealed_again(sealed, keys, tmp_path, name):
    (tmp_path / "cohort.csv").write_text("a"), histograph.seal(tmp_path / "cohort.csv", key=keys.private)
    (tmp_path / "cohort.csv.seal").rename(tmp_path / "renamed.seal")
    renamed = (tmp_path / name).rename(tmp_path / "renamed")
    with pytest.raises(InputError, match=f"was sealed as '{name}'.*verify --name"):
        histograph.verify(renamed, key=keys.public)
    with pytest.raises(InputError, match="not as 'renamed'"):
        histograph.verify(renamed, key=keys.public, name="renamed")
    assert main(["verify", str(renamed), "--key", str(keys.public), "--name", name]) == 0
    (renamed / "labels.csv" if renamed.is_dir() else renamed).write_text("other")
    assert len(histograph.verify(renamed, key=keys.public, name=name).changed) == 1
    assert histograph.seal(renamed, key=keys.private).name == "renamed"
    assert not is_caught(renamed, keys)


def test_a_pin_refuses_an_older_version(tmp_path, keys):
    older = shutil.copytree(folder := sealed_folder(tmp_path / "slides", keys, "old"), tmp_path / "backup/slides")
    (folder / "a.svs").write_text("new")
    newer = histograph.seal(folder, key=keys.private)
    assert newer.fingerprint == hashlib.sha256(newer.seal.read_bytes()).hexdigest()
    assert not histograph.verify(older, key=keys.public).pinned
    with pytest.raises(InputError, match="--pin does not pin"):
        histograph.verify(older, key=keys.public, pin=newer.fingerprint)
    (pins := Path(f"{keys.public}.pins")).write_text(f"# current\n\n{newer.fingerprint}  slides/histograph.seal\n")
    assert histograph.verify(folder, key=keys.public).pinned
    assert_refused(older, keys, "does not pin")
    pins.write_text("")
    assert_refused(folder, keys, "does not pin")
    pins.write_text(newer.fingerprint[:12])
    with pytest.raises(InputError, match="no fingerprint"):
        histograph.verify(folder, key=keys.public)


def test_a_subfolders_own_seal_does_not_overrule_the_outer_one(tmp_path, keys):
    inner, other = (sealed_folder(tmp_path / name / "slides", keys, name) for name in ("study", "other"))
    histograph.seal(inner.parent, key=keys.private)
    histograph.seal(inner, key=keys.private), histograph.seal(inner / "a.svs", key=keys.private)
    assert not is_caught(inner / "a.svs", keys)  # sealed later, but of the same content
    swap(inner, other)
    assert_refused(inner, keys, "may have been swapped")
    (tmp_path / "slides").symlink_to(inner)
    assert_refused(tmp_path / "slides", keys, "may have been swapped")

    outer = histograph.seal(inner.parent, key=keys.private)  # the remedy, had its owner changed it
    Path(f"{keys.public}.pins").write_text(outer.fingerprint)
    assert not is_caught(inner, keys)
    study = inner.parent.rename(tmp_path / "renamed")
    assert_refused(study / "slides", keys, "was sealed as 'study'")
    (study / "histograph.seal").unlink()
    assert_refused(study / "slides", keys, "does not pin")


def test_a_colleagues_sealed_folder_verifies_inside_ones_own(sealed, keys, tmp_path):
    colleague = histograph.keygen(out=tmp_path / "colleague")
    assert not is_caught(sealed_folder(sealed / "model", colleague, "theirs"), colleague)


@pytest.mark.parametrize("kind", ["text", "link", "dangling link", "folder", "pipe", "key"])
def test_sealing_replaces_nothing_but_a_seal(sealed, keys, kind):
    own, key = sealed / "labels.csv.seal", keys.private
    {
        "text": lambda: own.write_text("my notes"),
        "link": lambda: own.symlink_to(sealed / "histograph.seal"),
        "dangling link": lambda: own.symlink_to("nowhere"),
        "folder": own.mkdir,
        "pipe": lambda: os.mkfifo(own),
        "key": lambda: key.rename(own),
    }[kind]()
    before = own.lstat().st_ino
    with pytest.raises(InputError, match=r"labels\.csv\.seal: .*would replace it\. Move it away"):
        histograph.seal(sealed / "labels.csv", key=own if kind == "key" else key)
    assert own.lstat().st_ino == before


def test_a_file_cannot_take_its_folders_seal(sealed, keys):
    (sealed / "histograph").write_text("a program")
    with pytest.raises(InputError, match="Seal the folder instead"):
        histograph.seal(sealed / "histograph", key=keys.private)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"[" * 100_000, id="deep"),
        b"\xff",
        b"[]",
        b'{"format_version": "2"}',
        b'{"format_version": 2, "sealed_at": "", "sha256": {}}',
        b'{"format_version": 2, "name": null, "sealed_at": "", "sha256": {}}',
        b'{"format_version": 2, "name": "cohort", "sealed_at": "", "sha256": ["a"]}',
        b'{"format_version": 2, "name": "cohort", "sealed_at": "", "sha256": {"\\ud800": ""}}',
    ],
)
def test_a_malformed_seal_is_a_clear_error_even_if_it_is_signed(sealed, keys, content):
    signature = read_private_key(keys.private).sign(b"Histograph seal\n" + content)
    (sealed / "histograph.seal").write_bytes(signature.hex().encode() + b"\n" + content)
    for call, key in ((histograph.verify, keys.public), (histograph.seal, keys.private)):
        with pytest.raises(InputError, match=r"histograph\.seal: is not a Histograph seal"):
            call(sealed, key=key)


def test_a_stored_version_1_seal_verifies_anywhere_and_says_that_it_names_nothing(tmp_path, capsys, caplog):
    folder, key = shutil.copytree(STORED / "defences-1/sealed", tmp_path / "any"), STORED / "defences-1/key.pub"
    assert main(["verify", str(folder), "--key", str(key)]) == 0
    assert "names nothing" in capsys.readouterr().out
    require_sealed(key, [folder]), keep_sealed(key, [folder], {})
    assert caplog.text.count("names nothing") == 2
    with pytest.raises(InputError, match="names nothing"):
        histograph.verify(folder, key=key, name="any")


def test_stored_version_2_seals_verify_under_their_names_alone(tmp_path):
    """Never regenerate them."""
    stored = shutil.copytree(STORED / "seal-2", tmp_path / "copy")
    for name, files in (("site-a/slides", 2), ("labels.csv", 1)):
        found = histograph.verify(stored / name, key=stored / "key.pub")
        assert (found.name, found.intact, found.failures, found.pinned) == (name, files, [], True)
    with pytest.raises(InputError, match="was sealed as 'site-a/slides'"):
        histograph.verify((stored / "site-a").rename(stored / "site-b") / "slides", key=stored / "key.pub")
