import json

import numpy as np
import openslide
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import GLASS, PINK, PURPLE, slide_file, stained
from PIL import Image

from histograph.errors import InputError
from histograph.slides import tissue
from histograph.slides.opening import open_slide
from histograph.slides.slide import Box
from histograph.slides.tiling import TilingSettings, _tissue_shares, tile_slide
from histograph.slides.tissue import find_tissue
from histograph.slides.writing import write_pyramid


def overview(patch, glass=GLASS):
    pixels = np.full((120, 120, 3), glass, np.uint8)
    pixels[30:90, 30:90] = patch
    return pixels


@pytest.mark.parametrize("glass", [GLASS, (255, 255, 255), (222, 212, 224), (205, 225, 205)])
@pytest.mark.parametrize("colour", [PINK, PURPLE, (245, 222, 238), (170, 120, 90)])
def test_tissue_is_found_against_the_slides_own_glass(glass, colour):
    found = find_tissue(overview(stained(60, 60, np.multiply(colour, glass) / 255, grain=2, contrast=4), glass))
    assert found[32:88, 32:88].all()
    assert found.mean() < 0.3


@pytest.mark.parametrize("colour", [PINK, (238, 222, 234), (180, 178, 184), (150, 150, 150)])
def test_an_image_that_is_all_tissue_is_kept(colour):
    assert find_tissue(stained(100, 100, colour, grain=2)).mean() > 0.9


@pytest.mark.parametrize("pen", [(40, 160, 130), (40, 80, 180), (150, 190, 235), (200, 20, 25), (30, 30, 32)])
def test_pen_ink_is_dropped_beside_tissue(pen):
    pixels = overview(stained(60, 60, grain=2))
    pixels[:, 100:112] = pen
    found = find_tissue(pixels)
    assert not found[:, 96:].any()
    assert found[32:88, 32:88].all()


def test_glass_beside_unscanned_white_is_not_tissue():
    assert not find_tissue(overview((225, 214, 226), glass=(255, 255, 255))).any()


def test_working_in_strips_changes_nothing(monkeypatch):
    pixels = np.tile(overview(stained(60, 60, grain=2)), (3, 1, 1))
    whole = find_tissue(pixels)
    monkeypatch.setattr(tissue, "_ROWS_AT_ONCE", 29)
    assert np.array_equal(find_tissue(pixels), whole)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 9), st.integers(0, 99))
def test_tissue_shares_equal_a_count_of_pixels(height, width, side, seed):
    mask = np.random.default_rng(seed).random((height, width)) < 0.5
    padded = np.pad(mask, ((0, -height % side), (0, -width % side)))
    expected = padded.reshape(len(padded) // side, side, -1, side).mean(axis=(1, 3))
    assert np.allclose(_tissue_shares(mask, Box(0, 0, width, height), side), expected, atol=1e-5)


def test_tiles_cover_the_same_microns_at_any_scan_resolution(tmp_path):
    fine = stained(1280, 1280, grain=32)
    write_pyramid(tmp_path / "40x.tiff", fine, 0.25, "zlib")
    write_pyramid(tmp_path / "20x.tiff", np.asarray(Image.fromarray(fine).reduce(2)), 0.5, "zlib")
    with open_slide(tmp_path / "40x.tiff") as a, open_slide(tmp_path / "20x.tiff") as b:
        at_40, at_20 = tile_slide(a, TilingSettings()), tile_slide(b, TilingSettings())
        assert np.array_equal(at_40.coords, 2 * at_20.coords)
        assert np.abs(at_40.read(a).astype(int) - at_20.read(b)).mean() < 1
        assert np.array_equal(tile_slide(a, TilingSettings(mpp=2)).tissue, at_40.tissue)


def square(x, y, side):
    return [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]


def test_the_users_outlines_replace_detection_and_keep_their_holes(tmp_path):
    shapes = [[square(0, 0, 960), square(320, 320, 320)], [square(960, 640, 320)]]
    features = [{"type": "Feature", "geometry": {"type": "Polygon", "coordinates": shape}} for shape in shapes]
    (tmp_path / "m.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    with open_slide(slide_file(tmp_path / "a.tiff")) as slide:
        coords = tile_slide(slide, TilingSettings(min_tissue=0.3), tmp_path / "m.geojson").coords
        region = TilingSettings(min_tissue=0.3, region=Box(640, 320, 640, 640))
        assert tile_slide(slide, region, tmp_path / "m.geojson").coords.tolist() == [[640, 320], [640, 640], [960, 640]]
    ring = {(x, y) for x in (0, 320, 640) for y in (0, 320, 640)} - {(320, 320)}
    assert set(map(tuple, coords.tolist())) == ring | {(960, 640)}


def test_the_users_mask_picture_may_have_any_resolution_but_not_any_shape(tmp_path):
    labels = np.zeros((30, 40), np.uint8)
    labels[20:, :10] = 1
    Image.fromarray(labels).save(tmp_path / "m.png")
    Image.fromarray(labels.T).save(tmp_path / "turned.png")
    with open_slide(slide_file(tmp_path / "a.tiff")) as slide:
        assert tile_slide(slide, TilingSettings(), tmp_path / "m.png").coords.tolist() == [[0, 640]]
        with pytest.raises(InputError, match="another shape"):
            tile_slide(slide, TilingSettings(), tmp_path / "turned.png")


def test_tiles_cover_the_labelled_tissue_of_the_panda_slide(data):
    mask_path = next(data.glob("panda/train_label_masks/*"))
    with open_slide(next(data.glob("panda/train_images/*"))) as slide, openslide.OpenSlide(mask_path) as mask:
        tiling, masked = tile_slide(slide, TilingSettings()), tile_slide(slide, TilingSettings(), mask_path)
        labelled = np.asarray(mask.read_region((0, 0), 0, mask.dimensions))[..., 0] > 0
    covered = np.zeros_like(labelled)
    for x, y in tiling.coords:
        covered[y : y + tiling.tile_level0_px, x : x + tiling.tile_level0_px] = True
    assert covered[labelled].mean() >= 0.95
    assert len(tiling.coords) <= len(masked.coords)


def test_real_pen_strokes_are_dropped(data):
    pixels = np.asarray(Image.open(data / "ink/deron_slide-pen.png").convert("RGB"))
    red, green, blue = pixels.transpose(2, 0, 1)
    found = find_tissue(pixels)
    assert found[(red > 150) & (green < 50) & (blue < 60)].mean() < 0.02
    assert found[200:340, 260:400].all()
