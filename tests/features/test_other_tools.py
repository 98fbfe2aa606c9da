"""The files here are written by hand to each tool's layout, not by our own export."""

import shutil

import h5py
import numpy as np
import pytest
import torch
from making import graded_bags, read_csv, slide_file

import histograph
from histograph import InputError
from histograph.features.reading import read_bag
from histograph.grading.batch import Sample

SLIDE_MPP, SIDE, CORNER = 0.2527, 512, np.array([40_123, 17_001])
QUICK = {"folds": 2, "epochs": 1}


def write(path, attributes=None, **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes or {})
        for name, (values, described) in datasets.items():
            file.create_dataset(name, data=values).attrs.update(described)
    return path


def clam(root, name, features, coords):
    write(
        root / "patches" / f"{name}.h5",
        coords=(coords, {"patch_size": 128, "patch_level": 1, "downsample": [4.0002] * 2}),
    )
    for folder in ("pt_files", "masks"):
        (root / folder).mkdir(exist_ok=True)
    torch.save(torch.from_numpy(features), root / "pt_files" / f"{name}.pt")
    (root / "masks" / f"{name}.jpg").touch()
    return write(root / "h5_files" / f"{name}.h5", features=(features, {}), coords=(coords, {}))


def trident(root, name, features, coords, encoder="uni_v1", power=20):
    tiling = {"patch_size": 256, "patch_size_level0": SIDE, "level0_magnification": 40, "target_magnification": power}
    place = root / "20x_256px_0px_overlap"
    write(place / "patches" / f"{name}_patches.h5", coords=(coords, tiling))
    (root / "thumbnails").mkdir(exist_ok=True)
    (root / "thumbnails" / f"{name}.jpg").touch()
    named = {"name": name, "encoder": encoder}
    return write(place / "features_uni_v1" / f"{name}.h5", features=(features, named), coords=(coords, tiling))


def stamp(root, name, features, coords):
    attributes = {"unit": "um", "tile_size_um": SIDE * SLIDE_MPP, "tile_size_px": 224, "extractor": "uni"}
    arrays = {"feats": (features.astype(np.float16), {}), "coords": ((coords * SLIDE_MPP).astype(np.float32), {})}
    return write(root / "uni-0a1b2c3d" / f"{name}.h5", attributes, **arrays)


@pytest.fixture(scope="module")
def cohorts(tmp_path_factory):
    root = tmp_path_factory.mktemp("tools")
    for path in graded_bags(root / "plain", 18).glob("*.h5"):
        bag = read_bag(path)
        for tool in (clam, trident, stamp):
            exact = bag.features.astype(np.float16).astype(np.float32)
            tool(root / tool.__name__, bag.id, exact, 2 * bag.coords.astype(int) + CORNER)
    return root


def test_one_cohort_in_three_layouts_gives_one_result(cohorts, tmp_path):
    labels, results = cohorts / "plain/labels.csv", []
    for tool in ("clam", "trident", "stamp"):
        files, out = cohorts / tool, tmp_path / tool
        done = [
            histograph.train(files, labels=labels, out=out / "m", **QUICK),
            histograph.predict(out / "m", files, out=out / "p", heatmaps=False),
            histograph.index_add(out / "a", files, labels=labels, method="nearest"),
            histograph.audit(
                out / "m", files, labels=labels, out=out / "u", attack=["edges@0.25"], steps=1, restarts=1
            ),
        ]
        assert [each.failures for each in done] == [[]] * 4
        hits = histograph.search(out / "a", next(files.rglob("[hfu]*/s03.h5")), level="region").answers[0].hits
        graded = [each.probabilities for each in done[1].predictions]
        results.append((done[0].metrics, graded, [hit.id for hit in hits], done[3].rows))
    assert results[0] == results[1] == results[2]


def test_positions_come_out_in_level_0_pixels_or_say_that_they_do_not(cohorts, tmp_path):
    expected = 2 * read_bag(cohorts / "plain/s00.h5").coords + CORNER
    for path in (
        "clam/h5_files/s00.h5",
        "trident/20x_256px_0px_overlap/features_uni_v1/s00.h5",
    ):
        bag = read_bag(cohorts / path)
        assert (bag.coords.tolist(), bag.tile_level0_px) == (expected.tolist(), SIDE)
    histograph.train(cohorts / "stamp", labels=cohorts / "plain/labels.csv", out=tmp_path / "m", **QUICK)
    call = tmp_path / "m", cohorts / "stamp/uni-0a1b2c3d/s00.h5"
    histograph.predict(*call, out=tmp_path / "um"), histograph.predict(*call, out=tmp_path / "px", slide_mpp=SLIDE_MPP)
    in_um, in_px = (read_csv(tmp_path / unit / "tiles/s00.csv") for unit in ("um", "px"))
    assert np.allclose([[float(row["x_um"]), float(row["y_um"])] for row in in_um], expected * SLIDE_MPP, atol=0.1)
    assert [[float(row["x"]), float(row["y"])] for row in in_px] == expected.tolist()
    assert [(tmp_path / unit / "qupath").exists() for unit in ("um", "px")] == [False, True]
    histograph.attack(*call, attack="feature-noise", out=tmp_path / "t", slide_mpp=SLIDE_MPP)
    attacked, clean = read_bag(tmp_path / "t/attacked/s00.h5"), read_bag(call[1])
    assert (attacked.recipe, attacked.coords.tolist()) == (clean.recipe, clean.coords.tolist())


def test_rounding_to_micrometres_does_not_change_the_graph(tmp_path):
    rng = np.random.default_rng(0)
    coords = SIDE * np.argwhere(rng.random((40, 200)) < 0.4) + CORNER
    features = np.zeros((len(coords), 2), np.float32)
    a, b = (Sample.of(read_bag(tool(tmp_path, "a", features, coords))).graph.pairs for tool in (clam, stamp))
    assert np.array_equal(a, b)


def test_stamps_first_format_is_read_and_an_unknown_unit_is_not(tmp_path):
    arrays = {"feats": (np.ones((2, 3)), {})}
    assert read_bag(write(tmp_path / "a.h5", coords=([[0, 0], [224, 0]], {}), **arrays)).coords[1, 0] == 256
    with pytest.raises(InputError, match="unit"):
        read_bag(write(tmp_path / "b.h5", coords=([[0, 0], [300, 0]], {}), **arrays))


@pytest.mark.parametrize(("odd", "cause"), [({"encoder": "conch_v1"}, "trident:conch_v1"), ({"power": 10}, "scale 1 ")])
def test_a_mixed_cohort_is_refused_naming_the_odd_file(cohorts, tmp_path, odd, cause):
    files, labels = shutil.copytree(cohorts / "trident", tmp_path / "mixed"), cohorts / "plain/labels.csv"
    trident(files, "s00", np.ones((1, 12), np.float32), CORNER[None], **odd)
    for call in (
        lambda: histograph.train(files, labels=labels, out=tmp_path / "m"),
        lambda: histograph.index_add(tmp_path / "a", files),
        lambda: histograph.export(files, to="clam", out=tmp_path / "e"),
    ):
        with pytest.raises(InputError, match=rf"^[^,]*s00\.h5: .*{cause}"):
            call()
    with pytest.raises(InputError, match=r"same id.*one of their folders"):
        histograph.train([files, cohorts / "stamp"], labels=labels, out=tmp_path / "m")


def test_exports_have_each_tools_layout_and_read_back_as_ours(tmp_path, tiny):
    ours = read_bag(histograph.extract(slide_file(tmp_path / "a.1.tiff"), out=tmp_path / "f", encoder=tiny).file("a.1"))
    files = {
        tool: histograph.export(tmp_path / "f", to=tool, out=tmp_path / tool).files[0]
        for tool in ("clam", "trident", "stamp")
    }
    assert files["clam"] == tmp_path / "clam/h5_files/a.1.h5"
    assert np.array_equal(torch.load(tmp_path / "clam/pt_files/a.1.pt", weights_only=True), ours.features)
    with h5py.File(tmp_path / "clam/patches/a.1.h5") as file:
        assert (file["coords"].attrs["patch_size"], file["coords"].attrs["patch_level"]) == (320, 0)
    assert files["trident"].match("trident/16x_256px_0px_overlap/features_encoder*/a.1.h5")
    with h5py.File(files["trident"]) as file, h5py.File(ours.path) as original:
        assert (dict(file["coords"].attrs), file["coords"].dtype) == (dict(original["coords"].attrs), np.int64)
    with h5py.File(files["stamp"]) as file:
        assert (file["feats"].dtype, file["coords"].dtype) == (np.float16, np.float32)
        assert file["coords"][:].tolist() == [[160, 160], [320, 160]]
        assert [file.attrs[key] for key in ("unit", "tile_size_um", "tile_size_px", "feat_type")] == [
            "um",
            160,
            256,
            "tile",
        ]
        assert "stamp_version" not in file.attrs
    for path in files.values():
        back = read_bag(path)
        assert (back.recipe, back.source, back.coords.tolist()) == (ours.recipe, ours.source, ours.coords.tolist())
        assert np.allclose(back.features, ours.features, rtol=1e-3, atol=1e-4)


def test_export_between_tools_asks_for_what_it_lacks_and_replaces_only_its_own(cohorts, tmp_path):
    source = shutil.copytree(cohorts / "clam", tmp_path / "clam")
    assert "--slide-mpp" in histograph.export(source, to="stamp", out=tmp_path / "e").failures[0].remedy
    for _ in range(2):
        result = histograph.export(source, to="stamp", out=tmp_path / "e", slide_mpp=SLIDE_MPP)
        assert (len(result.files), result.failures) == (18, [])
    assert np.allclose(read_bag(result.files[0]).coords, read_bag(cohorts / "stamp/uni-0a1b2c3d/s00.h5").coords)
    assert len(histograph.export(cohorts / "trident", to="clam", out=source).failures) == 18


def test_an_export_keeps_whose_encoder_it_was_and_a_lone_tile_gets_the_cohorts_size(cohorts, tmp_path):
    moved = read_bag(histograph.export(cohorts / "trident", to="stamp", out=tmp_path / "s", slide_mpp=0.2).files[0])
    assert (moved.recipe.encoder, moved.tile_level0_px) == ("stamp:trident_uni_v1", pytest.approx(SIDE * 0.2, abs=0.01))
    source = shutil.copytree(cohorts / "clam/h5_files", tmp_path / "bare")
    write(source / "lone.h5", features=(np.ones((1, 12)), {}), coords=(CORNER[None], {}))
    files = histograph.export(source, to="trident", out=tmp_path / "t", slide_mpp=0.25).files
    assert (len(files), {file.parts[-3] for file in files}) == (19, {"40x_512px_0px_overlap"})


def test_damaged_patches_do_not_cost_clams_features(tmp_path):
    path = clam(tmp_path, "a", np.ones((2, 3), np.float32), np.array([[0, 0], [64, 0]]))
    (tmp_path / "patches/a.h5").write_bytes(b"cut short")
    assert read_bag(path).tile_level0_px == 64


def test_files_as_clam_really_writes_them(data, tmp_path):
    with_positions, bare = (read_bag(next(data.glob(f"clam/{folder}/*"))) for folder in ("h5_files", "pt_files"))
    assert (with_positions.tile_level0_px, with_positions.coords[0].tolist(), bare.coords) == (256, [5937, 6550], None)
    assert np.array_equal(with_positions.features, bare.features)
    assert histograph.index_add(tmp_path, data / "clam").added == [bare.id]
    with pytest.raises(InputError, match="h5_files"):
        read_bag(next(data.glob("clam/patches/*")))
