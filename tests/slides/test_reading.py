import shutil

import numpy as np
import openslide
import pytest
import tifffile
from making import on_glass, slide_file, stained
from PIL import Image

from histograph.errors import InputError
from histograph.slides.opening import name_of, one_file_per_slide, open_slide, slide_files
from histograph.slides.scale import pixel_size
from histograph.slides.slide import Box
from histograph.slides.tiling import TilingSettings, tile_slide, why_no_tiles
from histograph.slides.writing import write_pyramid

PIXELS = stained(600, 700)


def test_a_written_pyramid_opens_in_openslide_with_its_pixels_and_scale(tmp_path):
    write_pyramid(tmp_path / "a.tiff", PIXELS, 0.25, "zlib")
    with openslide.OpenSlide(tmp_path / "a.tiff") as slide:
        assert slide.level_downsamples == (1, 4)
        assert float(slide.properties["openslide.mpp-x"]) == pytest.approx(0.25)
        assert np.array_equal(np.asarray(slide.read_region((0, 0), 0, (700, 600)))[..., :3], PIXELS)


@pytest.mark.parametrize(
    "layout",
    [
        {"tile": (128, 128), "photometric": "rgb"},
        {"rowsperstrip": 37, "photometric": "rgb", "compression": "zlib"},
        {"tile": (64, 128), "photometric": "rgb", "planarconfig": "separate"},
        {"tile": (128, 128), "photometric": "minisblack"},
    ],
)
def test_ome_tiff_layouts_give_the_same_pixels(tmp_path, layout):
    planes = "planarconfig" in layout or layout["photometric"] == "minisblack"
    metadata = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.25}
    tifffile.imwrite(
        tmp_path / "a.ome.tif", PIXELS.transpose(2, 0, 1) if planes else PIXELS, metadata=metadata, **layout
    )
    with open_slide(tmp_path / "a.ome.tif") as slide:
        region = slide.read(Box(500, 450, 256, 256), (256, 256))
        assert pixel_size(slide, 0.625, None) == 0.25
    assert np.array_equal(region[:150, :200], PIXELS[450:, 500:])
    assert (region[150:] == 255).all()


def test_the_coarsest_level_with_enough_detail_is_read(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        for level, value in enumerate((10, 20, 30)):
            where = {"subifds": 2} if level == 0 else {"subfiletype": 1}
            tiff.write(np.full((1024 >> level, 1024 >> level, 3), value, np.uint8), tile=(128, 128), **where)
    with open_slide(tmp_path / "a.ome.tif") as slide:
        assert [slide.read(Box(0, 0, side, side), (100, 100))[0, 0, 0] for side in (150, 199, 390, 800)] == [
            10,
            20,
            20,
            30,
        ]


def test_each_source_tile_is_decoded_once(tmp_path):
    metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite(tmp_path / "a.ome.tif", stained(1280, 1280), tile=(256, 256), metadata=metadata)
    with open_slide(tmp_path / "a.ome.tif") as slide:
        tiles = tile_slide(slide, TilingSettings()).read(slide)
        assert len(tiles) == 16
        assert slide._segment.cache_info().misses == 25


def test_transparent_parts_are_white(tmp_path):
    rgba = np.dstack([PIXELS, np.full((600, 700), 255, np.uint8)])
    rgba[:, 300:] = 0
    Image.fromarray(rgba).save(tmp_path / "a.png")
    with open_slide(tmp_path / "a.png") as image, open_slide(slide_file(tmp_path / "b.tiff")) as slide:
        assert (image.read(Box(300, 0, 64, 64), (64, 64)) == 255).all()
        assert (slide.read(Box(1280, 0, 64, 64), (64, 64)) == 255).all()
        assert set(tile_slide(image, TilingSettings()).coords[:, 0]) == {0, 256}


def test_sixteen_bit_grey_and_rotated_photographs_read_as_they_look(tmp_path):
    Image.fromarray(PIXELS[..., 1].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "turned.png", exif=exif)
    with open_slide(tmp_path / "deep.png") as deep, open_slide(tmp_path / "turned.png") as turned:
        assert np.array_equal(deep.overview(1)[..., 0], PIXELS[..., 1])
        assert np.array_equal(turned.overview(1), PIXELS)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
@pytest.mark.parametrize(("dpi", "mpp"), [(72, None), (96, None), (300, None), (50_800, 0.5)])
def test_screen_resolution_is_no_pixel_size(tmp_path, name, dpi, mpp):
    Image.fromarray(PIXELS).save(tmp_path / name, dpi=(dpi, dpi))
    with open_slide(tmp_path / name) as image:
        assert image.is_plain
        assert pixel_size(image, 0.625, None) == pytest.approx(mpp)


@pytest.mark.parametrize("mpp", [None, 0.025, 5.0, 352.8])
def test_a_slide_without_a_plausible_pixel_size_is_refused_until_it_is_declared(tmp_path, mpp):
    with open_slide(slide_file(tmp_path / "a.tiff", mpp=mpp)) as slide:
        with pytest.raises(InputError, match=r"a\.tiff.*--slide-mpp"):
            tile_slide(slide, TilingSettings())
        assert tile_slide(slide, TilingSettings(slide_mpp=0.5)).coords.tolist() == [[320, 320], [640, 320]]


def test_a_pixel_size_at_odds_with_the_objective_is_refused(tmp_path):
    description = "Aperio Image Library\n1280x960|AppMag = 10|MPP = 0.1"
    tifffile.imwrite(tmp_path / "a.svs", on_glass(), tile=(256, 256), description=description, metadata=None)
    with open_slide(tmp_path / "a.svs") as slide, pytest.raises(InputError, match="10× objective"):
        pixel_size(slide, 0.625, None)


@pytest.mark.parametrize("name", ["a.svs", "a.tiff", "a.png", "a.ome.tif", "a.dcm"])
@pytest.mark.parametrize("content", [b"", b"II*\0 not a slide"])
def test_a_broken_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        open_slide(tmp_path / name)


def test_a_mirax_slide_includes_its_folder(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a.mrxs", "a/Data0000.dat"):
        (tmp_path / name).touch()
    assert [file.name for file in slide_files(tmp_path / "a.mrxs")] == ["a.mrxs", "Data0000.dat"]


def test_the_files_of_one_dicom_series_are_one_slide(data, tmp_path):
    files = [shutil.copy(data / "slides/sm_image.dcm", tmp_path / name) for name in ("a.dcm", "b.dcm")]
    assert name_of(files[0]) == tmp_path.name
    other = shutil.copy(next(data.glob("slides/multi*.dcm")), tmp_path / "c.dcm")
    assert one_file_per_slide([*files, other]) == [files[0], other]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("slides/tcga-cr-7395-01a-01-ts1.svs", "no pixel size"),
        ("slides/multi_frame_jpeg_camelyon_challenge_image.dcm", "too coarse"),
        ("slides/sm_image.dcm", "smaller than one tile"),
        ("slides/test3-TRITC-2-560.ndpi", "fluorescence"),
        ("panda/train_label_masks/006f6aa35a78965c92fffd1fbd53a058_mask.tiff", "label mask"),
        ("ink/histolab_no-tissue-green-pen.png", "only glass or ink"),
    ],
)
def test_real_files_that_give_no_tiles_say_why(data, name, cause):
    with open_slide(data / name) as slide, pytest.raises(InputError, match=cause):
        tiling = tile_slide(slide, TilingSettings())
        assert len(tiling.coords) == 0
        raise why_no_tiles(slide, tiling)


def test_real_slides_read_as_their_own_libraries_read_them(data):
    box = Box(500, 600, 300, 300)
    with open_slide(data / "slides/OS-1-detail.ome.tif") as slide:
        assert pixel_size(slide, 0.625, None) == pytest.approx(0.227, abs=1e-3)
        assert np.array_equal(slide.read(box, (300, 300)), tifffile.imread(slide.path)[600:900, 500:800])
    with open_slide(data / "slides/tcga-cr-7395-01a-01-ts1.svs") as slide, openslide.OpenSlide(slide.path) as own:
        assert np.array_equal(
            slide.read(box, (300, 300)), np.asarray(own.read_region((500, 600), 0, (300, 300)))[..., :3]
        )


def test_a_vms_slide_claims_only_the_files_that_it_lists(tmp_path):
    files = [tmp_path / name for name in ("s1.vms", "s1_0.jpg", "s10.vms", "s11.svs")]
    for file in files:
        file.touch()
    files[0].write_bytes(b"[Virtual Microscope Specimen]\r\nImageFile=s1_0.jpg\r\n")
    assert one_file_per_slide(files) == [files[0], *files[2:]]


def test_a_tiled_tiff_is_a_scan_even_without_a_pyramid(tmp_path):
    tifffile.imwrite(tmp_path / "a.tiff", PIXELS, tile=(256, 256))
    with open_slide(tmp_path / "a.tiff") as slide, pytest.raises(InputError, match="no pixel size"):
        pixel_size(slide, 0.625, None)
