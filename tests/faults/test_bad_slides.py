import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import faulty_reader
import making
import numpy as np
import pytest
import tifffile
from making import graded_bags, image_file, on_glass, slide_file, stained
from PIL import Image

import histograph
from histograph.encoders.hub import fetch
from histograph.features.extractor import Extractor
from histograph.features.reading import read_bag
from histograph.grading.member import Member
from histograph.parallel import guard
from histograph.slides import isolated
from histograph.slides.opening import open_slide
from histograph.slides.tiling import TilingSettings, tile_slide


def causes(result):
    return {Path(failure.source).name: failure.cause for failure in result.failures}


@pytest.mark.parametrize(("name", "cause"), [("crashes", "crashed"), ("hangs", "no answer")])
def test_a_reader_that_crashes_or_hangs_costs_one_slide(tmp_path, tiny, monkeypatch, name, cause):
    for number, each in enumerate(("a", name, "z")):
        slide_file(tmp_path / "in" / f"{each}.tiff", number)
    histograph.extract(tmp_path / "in", out=tmp_path / "sound", encoder=tiny)
    monkeypatch.setattr(isolated, "_forward", faulty_reader.forward)
    monkeypatch.setattr(guard, "PATIENCE_S", 5 if name == "hangs" else 60)
    result = histograph.extract(tmp_path / "in", out=tmp_path / "f", encoder=tiny)
    assert (result.extracted, list(causes(result))) == (["a", "z"], [f"{name}.tiff"])
    assert cause in result.failures[0].cause
    for each in "az":
        assert np.array_equal(*(read_bag(tmp_path / run / f"{each}.h5").features for run in ("sound", "f")))


def test_several_readers_give_the_features_of_one_and_a_crash_still_costs_one_slide(tmp_path, tiny, monkeypatch):
    for number, each in enumerate(("a", "b", "crashes", "z")):
        slide_file(tmp_path / "in" / f"{each}.tiff", number)
    histograph.extract(tmp_path / "in", out=tmp_path / "one", encoder=tiny)
    monkeypatch.setattr(guard, "_readers_of", lambda _, readers=[]: readers)
    monkeypatch.setattr(Extractor, "readers", 3)
    monkeypatch.setattr(isolated, "_forward", faulty_reader.forward)
    result = histograph.extract(tmp_path / "in", out=tmp_path / "three", encoder=tiny)
    assert (result.extracted, list(causes(result))) == (["a", "b", "z"], ["crashes.tiff"])
    for each in "abz":
        assert np.array_equal(*(read_bag(tmp_path / run / f"{each}.h5").features for run in ("one", "three")))

    usual, *others = guard.shared_readers()
    guarded = guard.Guard(tmp_path)
    for reader in (usual, *others):
        reader.call(os.getpid)  # nothing is left waiting
    assert guarded.call(os.getpid) == usual.call(os.getpid)
    usual.send(time.sleep, 60), usual.send(time.sleep, 60)
    assert guarded.call(os.getpid, anywhere=True) != guarded.call(os.getpid) == usual.call(os.getpid)
    for reader in (usual, *others):
        reader.stop()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_pipe_is_refused_rather_than_waited_for(tmp_path, tiny):
    os.mkfifo(slide_file(tmp_path / "in" / "a.tiff").with_name("b.svs"))
    result = histograph.extract(tmp_path / "in", out=tmp_path / "f", encoder=tiny)
    assert (result.extracted, causes(result)) == (["a"], {"b.svs": "is not an ordinary file"})


def test_a_truncated_file_is_refused_wherever_it_ends(tmp_path, tiny):
    whole = [slide_file(tmp_path / "a.tiff"), image_file(tmp_path / "b.png"), image_file(tmp_path / "c.jpg")]
    tifffile.imwrite(ome := tmp_path / "d.ome.tif", on_glass(), tile=(256, 256), metadata={"PhysicalSizeX": 0.5})
    (tmp_path / "in").mkdir()
    for path in [*whole, ome]:
        for percent in (1, 30, 60, 90):
            (tmp_path / "in" / f"{percent}{path.name}").write_bytes(
                path.read_bytes()[: path.stat().st_size * percent // 100]
            )
    result = histograph.extract(tmp_path / "in", out=tmp_path / "f", encoder=tiny)
    assert (result.extracted, len(result.failures)) == ([], 16)
    assert all("cannot be read" in cause for cause in causes(result).values())


def test_every_kind_of_pixel_gives_the_features_of_what_it_shows(tmp_path, tiny):
    folder = tmp_path / "Schnitte für 病理"
    folder.mkdir()
    palette = Image.fromarray(stained(512, 512)).quantize()
    colour, grey = palette.convert("RGB"), palette.convert("L")
    for name, image in {"colour": colour, "palette": palette, "alpha": colour.convert("RGBA")}.items():
        image.save(folder / f"{name}.png")
    tifffile.imwrite(folder / "deep.tif", np.asarray(colour).astype(np.uint16) * 257)
    tifffile.imwrite(folder / "tiled.tif", np.asarray(colour).astype(np.uint16) * 257, tile=(256, 256))
    for name, image in {"grey": grey.convert("RGB"), "grey 8": grey, "grey α": grey.convert("LA")}.items():
        image.save(folder / f"{name}.png")
    tifffile.imwrite(folder / "grey 16.tif", np.asarray(grey).astype(np.uint16) * 257)
    result = histograph.extract(folder, out=folder / "Merkmale é", encoder=tiny, slide_mpp=0.625)
    assert (len(result.extracted), result.failures) == (9, [])
    for name in result.extracted:
        like = result.file("grey" if name.startswith("grey") else "colour")
        assert np.array_equal(read_bag(result.file(name)).features, read_bag(like).features), name


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_name_that_is_not_utf8_is_refused_by_name(tmp_path, tiny):
    shutil.copy(slide_file(tmp_path / "in" / "a.tiff"), tmp_path / "in" / os.fsdecode(b"caf\xe9.tiff"))
    result = histograph.extract(tmp_path / "in", out=tmp_path / "f", encoder=tiny)
    assert (result.extracted, list(causes(result))) == (["a"], ["caf\\xe9.tiff"])


@pytest.mark.parametrize("value", [np.nan, 1e30])
def test_features_with_nan_or_huge_values_cost_one_slide_in_every_command(tmp_path, value):
    bags = graded_bags(tmp_path / "bags", 14)
    (bags / "s13.h5").unlink()
    np.save(bags / "s13.npy", np.full((9, 12), value))
    results = [
        histograph.train(bags, labels=bags / "labels.csv", out=tmp_path / "m", folds=2, epochs=1),
        histograph.predict(tmp_path / "m", bags, out=tmp_path / "p", heatmaps=False),
        histograph.index_add(tmp_path / "a", bags, method="nearest"),
        histograph.export(bags, to="clam", out=tmp_path / "e"),
        histograph.inspect(bags),
    ]
    assert [causes(result) for result in results] == [
        {"s13.npy": "holds NaN or infinite values, or values beyond 1e+12"}
    ] * 5


FULL_DISK = """
import resource, signal, sys, histograph
from histograph.cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
for call, limit in zip(sys.argv[1:], (90_000, 12_000, 12_000)):  # room for a preview, but not for its features
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    full = main(call.split())
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    print("status", full, main(call.split()))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_a_disk_that_takes_no_more_is_named_and_a_rerun_finishes(tmp_path, tiny):
    histograph.extract(image_file(tmp_path / "in" / "a.png"), out=tmp_path / "compiled", encoder=tiny)
    graded_bags(tmp_path / "bags", 12)
    calls = [
        f"extract in --out f --encoder {tiny} --tile 32",
        "train bags --labels bags/labels.csv --out m --folds 2 --epochs 1",
        "index add archive bags --method nearest",
    ]
    done = subprocess.run([sys.executable, "-c", FULL_DISK, *calls], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("status 1 0")) == (0, 3), done.stderr
    assert done.stderr.count("Free some space") == 3, done.stderr
    assert not list(tmp_path.rglob("*.partial"))


TILES = {
    "slides/CMU-1-Small-Region.svs": (20, 45),
    "slides/OS-1-detail.ome.tif": (4, 9),
    "slides/tcga-cr-7395-01a-01-ts1.svs": "no pixel size",
    "slides/multi_frame_jpeg_camelyon_challenge_image.dcm": "too coarse",
    "slides/sm_image.dcm": "smaller than one tile",
    "slides/test3-TRITC-2-560.ndpi": "fluorescence",
    "ink/histolab_no-tissue-green-pen.png": "only glass or ink",
    "ink/deron_slide-pen.png": (1, 9),
    "ink/histolab_tcga-red-pen.png": (1, 9),
    "ink/histolab_wsi-blue-pen.png": (1, 9),
    "ink/histoprep_slide_with_ink.jpeg": (1, 99),
}


def test_every_real_file_gives_tiles_of_tissue_or_its_reason(data, tmp_path, tiny):
    result = histograph.extract([data / "slides", data / "ink"], out=tmp_path, encoder=tiny)
    refused = causes(result)
    for name, expected in TILES.items():
        path = data / name
        if isinstance(expected, str):
            assert expected in refused[path.name]
            continue
        with open_slide(path) as slide:
            tiling = tile_slide(slide, TilingSettings())
            red, green, blue = np.moveaxis(tiling.read(slide).astype(int), 3, 0)
        assert np.array_equal(read_bag(tmp_path / f"{path.name.split('.')[0]}.h5").coords, tiling.coords)
        assert expected[0] <= len(tiling.coords) <= expected[1], name
        # Judged apart from the detector: haematoxylin and eosin both absorb green most.
        assert ((green < red - 5) & (green < blue - 5)).mean(axis=(1, 2)).min() > 0.01, name


def test_a_name_that_no_result_can_have_costs_one_slide(tmp_path):
    bags = graded_bags(tmp_path / "bags", 12)
    histograph.train(bags, labels=bags / "labels.csv", out=tmp_path / "m", folds=2, epochs=1, model="mean")
    names = ["two\nlines", "x" * 252, "é" * 120]
    inputs = [(bags / f"s0{number}.h5").rename(tmp_path / f"{name}.h5") for number, name in enumerate(names)]
    result = histograph.predict(tmp_path / "m", inputs, out=tmp_path / "p")
    assert [each.slide_id for each in result.predictions] == names[2:]
    assert len(result.failures) == 2 and not any("\n" in str(failure) for failure in result.failures)


def test_probabilities_that_are_not_finite_fail_their_slide(tmp_path, monkeypatch):
    bags, forward = graded_bags(tmp_path / "bags", 12), Member.forward
    (
        np.save(bags / "odd.npy", np.ones((99, 12))),
        (labels := bags / "labels.csv").write_text(labels.read_text() + "\nodd,x,A,0"),
    )
    monkeypatch.setattr(Member, "forward", lambda self, batch: forward(self, batch) / (batch.sizes[:, None] != 99) * 1)
    results = [
        histograph.train(bags, labels=labels, out=tmp_path / "m", folds=2, epochs=1, model="mean"),
        histograph.predict(tmp_path / "m", bags, out=tmp_path / "p", heatmaps=False),
        histograph.audit(tmp_path / "m", bags, labels=labels, out=tmp_path / "a", attack="feature-noise@1"),
    ]
    assert [list(causes(result)) for result in results] == [["odd.npy"]] * 3
    assert "not finite" in results[1].failures[0].cause and "nan" not in (tmp_path / "p/predictions.csv").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "[" * 100_000 + "]" * 100_000,
        '{"features":' * 600 + "[]" + "}" * 600,
        '{"type":"Polygon","coordinates":[[[0,0],[1e300,0],[0,1e300]]]}',
        '{"type":"Polygon","coordinates":[[[0,0],[1' + "0" * 400 + ",0],[0,1]]]}",
    ],
    ids=["nested lists", "nested features", "far away", "huge integer"],
)
def test_strange_geojson_costs_one_slide(tmp_path, tiny, text):
    (tmp_path / "mask.geojson").write_text(text)
    result = histograph.extract(
        slide_file(tmp_path / "a.tiff"), out=tmp_path / "f", encoder=tiny, mask=tmp_path / "mask.geojson"
    )
    assert "cannot be read as outlines" in result.failures[0].cause


@pytest.mark.parametrize("arguments", [["encoders"], ["encoders", "--json"], ["--help"]])
def test_a_reader_that_stops_early_causes_no_traceback(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "histograph", *arguments], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == b""


def test_a_failed_download_fails_its_test_in_ci(monkeypatch):
    monkeypatch.setenv("CI", "true")
    with pytest.raises(pytest.fail.Exception, match=r"holds no model\.safetensors"):
        monkeypatch.setattr(making, "find_encoder", lambda name: fetch("/no/such/folder", ("model.safetensors",)))
        making.pretrained("resnet18")
