import os
import shutil

import h5py
import numpy as np
import pytest
import tifffile
import torch
from making import GLASS, PURPLE, cosines, encoder_folder, image_file, slide_file
from PIL import Image

import histograph
from histograph import InputError, UsageError
from histograph.features.reading import read_bag
from histograph.slides.writing import write_pyramid
from histograph.storage import exclusive_folder, hash_file


def test_a_feature_file_has_tridents_layout_and_describes_itself(tmp_path, tiny):
    slide = slide_file(tmp_path / "in" / "Ünï 1.2.tiff")
    result = histograph.extract(tmp_path / "in", out=tmp_path / "f", encoder=tiny)
    with h5py.File(tmp_path / "f" / "Ünï 1.2.h5") as file:
        assert (file["features"].shape, file["features"].dtype) == ((2, 96), np.float32)
        assert (file["coords"][:].tolist(), file["coords"].dtype) == ([[320, 320], [640, 320]], np.int64)
        assert dict(file["coords"].attrs) == {
            **{"name": "Ünï 1.2", "patch_size": 256, "patch_size_level0": 320, "overlap": 0},
            **{"level0_magnification": 20, "target_magnification": 16, "level0_width": 1280, "level0_height": 960},
        }
        assert (file.attrs["mpp"], file.attrs["precision"]) == (0.625, result.precision)
        assert file.attrs["source_sha256"] == hash_file(slide)
        assert "whole_image" not in file
    assert (tmp_path / "f" / "previews" / "Ünï 1.2.jpg").exists()


def test_each_row_belongs_to_its_tile_and_matches_the_reference(tmp_path, tiny):
    from histograph.encoders.encoder import find_encoder
    from histograph.encoders.networks import build_network

    pixels = np.asarray(Image.open(image_file(tmp_path / "a.png", side=1024)))
    pixels = (pixels * np.linspace(0.5, 1, 1024)[:, None, None] * np.linspace(0.7, 1, 1024)[:, None]).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    histograph.extract(tmp_path / "a.png", out=tmp_path / "f", encoder=tiny, precision="fp32")
    bag = read_bag(tmp_path / "f" / "a.h5")
    tiles = [pixels[y : y + 256, x : x + 256] for x, y in bag.coords.astype(int)]
    tiles.append(np.asarray(Image.fromarray(pixels).resize((256, 256))))
    expected = build_network(find_encoder(tiny))(torch.from_numpy(np.stack(tiles))).numpy()
    assert (len(bag.features), bag.recipe.mpp) == (16, None)
    distances = np.linalg.norm(np.vstack([bag.features, bag.whole_image])[:, None] - expected, axis=2)
    assert distances.argmin(axis=1).tolist() == list(range(17))
    assert distances.diagonal().max() < 0.02 * np.linalg.norm(expected, axis=1).min()


def test_a_rerun_skips_a_slide_only_if_nothing_changed(tmp_path, tiny):
    slide = slide_file(tmp_path / "a.tiff")
    settings = {"encoder": tiny}

    def extracts(**change):
        settings.update(change)
        result = histograph.extract(slide, out=tmp_path / "f", **settings)
        assert len(result.extracted + result.unchanged) == 1
        return bool(result.extracted)

    assert extracts()
    assert not extracts()
    os.utime(slide, (1, 1))
    assert not extracts()
    slide_file(slide, seed=1)
    os.utime(slide, (1, 1))
    assert extracts()
    Image.new("L", (40, 30), 1).save(tmp_path / "mask.png")
    changes = {"mpp": 0.5, "tile": 224, "min_tissue": 0.5, "slide_mpp": 0.45, "mask": tmp_path / "mask.png"}
    changes["weights"] = encoder_folder(tmp_path / "other", seed=3) / "model.safetensors"
    for name, value in changes.items():
        assert (extracts(**{name: value}), extracts()) == (True, False), name
    (tmp_path / "f" / "a.h5").write_bytes(b"damaged")
    (failure,) = histograph.extract(slide, out=tmp_path / "f", **settings).failures
    assert "cannot be read as features" in failure.cause
    (tmp_path / "f" / "a.h5").unlink()
    assert extracts()


def test_bad_slides_do_not_stop_a_cohort(tmp_path, tiny):
    folder = tmp_path / "in"
    for name in ("a.tiff", "corrupt.tiff", "twin.tiff", "more/twin.tif", "z.tiff"):
        slide_file(folder / name)
    slide_file(folder / "unscaled.tiff", mpp=None)
    write_pyramid(folder / "glass.tiff", np.full((900, 900, 3), GLASS, np.uint8), 0.5)
    (folder / "empty.svs").touch()
    (folder / "._a.tiff").touch()
    with tifffile.TiffFile(folder / "corrupt.tiff") as tiff, (folder / "corrupt.tiff").open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[7])
        file.write(bytes(700))
    result = histograph.extract([folder, tmp_path / "absent.svs"], out=tmp_path / "f", encoder=tiny)
    assert result.extracted == ["a", "z"]
    failed = sorted(failure.source.rpartition("/")[2] for failure in result.failures)
    assert failed == ["absent.svs", "corrupt.tiff", "empty.svs", "glass.tiff", "twin.tif", "twin.tiff", "unscaled.tiff"]
    assert sorted(path.name for path in (tmp_path / "f").iterdir() if path.name != ".lock") == [
        "a.h5",
        "previews",
        "z.h5",
    ]


def test_no_file_is_overwritten_by_another_slide_of_its_name(tmp_path, tiny):
    histograph.extract(slide_file(tmp_path / "one" / "a.tiff"), out=tmp_path / "f", encoder=tiny)
    with h5py.File(tmp_path / "f" / "b.h5", "w") as foreign:
        foreign["features"] = np.ones((1, 4))
    before = [hash_file(tmp_path / "f" / name) for name in ("a.h5", "b.h5")]
    slide_file(tmp_path / "two" / "a.tiff", seed=1), slide_file(tmp_path / "two" / "b.tiff")
    assert len(histograph.extract(tmp_path / "two", out=tmp_path / "f", encoder=tiny).failures) == 2
    assert [hash_file(tmp_path / "f" / name) for name in ("a.h5", "b.h5")] == before


def test_previews_inside_the_input_folder_are_not_inputs(tmp_path, tiny):
    slide_file(tmp_path / "a.tiff")
    histograph.extract(tmp_path, out=tmp_path / "f", encoder=tiny)
    again = histograph.extract(tmp_path, out=tmp_path / "f", encoder=tiny)
    assert (again.unchanged, again.failures) == (["a"], [])


def test_two_runs_do_not_share_a_folder(tmp_path, tiny):
    with exclusive_folder(tmp_path / "f"), pytest.raises(InputError, match="another run"):
        histograph.extract(slide_file(tmp_path / "a.tiff"), out=tmp_path / "f", encoder=tiny)


@pytest.mark.parametrize(
    "wrong", [{"tile": 0}, {"mpp": float("nan")}, {"precision": "int4"}, {"runtime": "reference", "precision": "int8"}]
)
def test_wrong_settings_are_refused(tmp_path, tiny, wrong):
    with pytest.raises(UsageError):
        histograph.extract(slide_file(tmp_path / "a.tiff"), out=tmp_path / "f", encoder=tiny, **wrong)


def test_int8_calibration_travels_with_the_features_and_the_model(tmp_path, tiny):
    for number in range(8):
        slide_file(tmp_path / "in" / f"{number}.tiff", number, **({"colour": PURPLE} if number % 2 else {}))
    (tmp_path / "labels.csv").write_text("slide_id,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(8)))
    histograph.extract(tmp_path / "in", out=tmp_path / "int8", encoder=tiny, precision="int8")
    histograph.extract(tmp_path / "in", out=tmp_path / "float", encoder=tiny)
    trained_on = read_bag(tmp_path / "int8" / "3.h5").features
    assert 0.99 < cosines(trained_on, read_bag(tmp_path / "float" / "3.h5").features).min() < 1

    late = shutil.copy(tmp_path / "in" / "3.tiff", tmp_path / "late.tiff")
    assert histograph.extract(late, out=tmp_path / "int8", encoder=tiny).precision == "int8"
    assert np.array_equal(read_bag(tmp_path / "int8" / "late.h5").features, trained_on)

    histograph.train(tmp_path / "int8", labels=tmp_path / "labels.csv", out=tmp_path / "m", folds=2, epochs=1)
    shutil.rmtree(tmp_path / "int8")
    result = histograph.predict(tmp_path / "m", [late, tmp_path / "float" / "3.h5"], out=tmp_path / "p")
    assert np.array_equal(read_bag(tmp_path / "p" / "features" / "late.h5").features, trained_on)
    assert "precision floating point, not int8" in result.failures[0].cause


def test_eight_views_do_not_mind_how_an_image_is_turned(tmp_path, tiny):
    with Image.open(image_file(tmp_path / "in" / "a.png")) as image:
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "in" / "b.png")
    gaps = []
    for views in (1, 8):
        histograph.extract(
            tmp_path / "in", out=tmp_path / "f", encoder=tiny, views=views, whole_image_only=True, precision="fp32"
        )
        a, b = (read_bag(tmp_path / "f" / f"{name}.h5").features for name in "ab")
        assert a.shape == (1, 96)
        gaps.append(np.linalg.norm(a - b))
    assert gaps[1] < gaps[0] / 3


def test_features_do_not_outlive_a_slide_that_is_replaced_by_a_bad_one(tmp_path, tiny):
    histograph.extract(slide_file(tmp_path / "a.tiff"), out=tmp_path / "f", encoder=tiny)
    assert histograph.extract(tmp_path / "a.tiff", out=tmp_path / "f", encoder=tiny, slide_mpp=9).failures
    assert (tmp_path / "f" / "a.h5").exists()
    assert histograph.extract(slide_file(tmp_path / "a.tiff", mpp=None), out=tmp_path / "f", encoder=tiny).failures
    assert [path.name for path in (tmp_path / "f").glob("a.*")] == ["a.h5.outdated"]


def test_a_small_image_can_be_encoded_whole(tmp_path, tiny):
    image = image_file(tmp_path / "a.png", side=50)
    assert histograph.extract(image, out=tmp_path / "f", encoder=tiny, whole_image_only=True).extracted == ["a"]
