import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from making import PINK, PURPLE, cosines, image_file, slide_file, stained

import histograph
from histograph.encoders import openvino_runtime, torch_runtime
from histograph.encoders.encoder import find_encoder
from histograph.encoders.networks import build_network
from histograph.encoders.self_check import ATTACK_GRADIENT, HALF_FEATURES, INT8_FEATURES, SelfChecking
from histograph.features.extractor import Extractor
from histograph.features.reading import read_bag
from histograph.features.tiler import Tiler
from histograph.robustness.hardening.lessons import Lessons
from histograph.robustness.hardening.student import Student
from histograph.slides.tiling import TilingSettings

TILES = np.stack([stained(64, 64, colour, seed) for seed, colour in enumerate((PINK, PURPLE, PINK, PURPLE))])
FELL_BACK = "so fp32 is used instead"


def colours(tiles):
    """Features with a large mean."""
    return 1e4 + tiles.mean(axis=(1, 2))


def passes(fast, exact=colours, tolerance=INT8_FEATURES, tiles=TILES):
    return SelfChecking("it", fast, lambda: exact, tolerance).passes(lambda: tiles)


def test_a_large_mean_does_not_hide_wrong_features():
    def swapped(tiles):
        return colours(tiles)[[1, 0, 3, 2, 4]]

    assert cosines(colours(TILES), colours(TILES[::-1])).min() > 0.9999
    assert not passes(swapped)


def test_rounding_passes_even_on_tiles_that_are_all_alike():
    assert passes(lambda tiles: colours(tiles).round(), tolerance=HALF_FEATURES, tiles=TILES[[0, 0]])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("tolerance", [INT8_FEATURES, ATTACK_GRADIENT])
def test_one_value_that_is_not_finite_fails(tolerance, value):
    def spoilt(tiles):
        found = colours(tiles)
        found[1, 1] = value
        return found

    assert passes(colours, tolerance=tolerance)
    assert not passes(spoilt, tolerance=tolerance)


@pytest.fixture
def processor(tmp_path, monkeypatch):
    """Offers bf16 whatever the real one does. Once `is_faulty`, its reduced precision gives wrong features."""
    processor, real = SimpleNamespace(is_faulty=False, loaded=[]), openvino_runtime.OpenVinoRuntime

    class Runtime(real):
        def __init__(self, encoder, precision, calibration):
            super().__init__(encoder, "fp32" if precision == "bf16" else precision, calibration)
            self.precision, self.check_record = precision, tmp_path / f"{precision}.passed"
            processor.loaded.append(precision)

        def encode(self, tiles):
            features = super().encode(tiles)
            return features[:, ::-1] if processor.is_faulty and self.precision != "fp32" else features

    monkeypatch.setattr(openvino_runtime, "OpenVinoRuntime", Runtime)
    for module in ("encoders.runtime", "features.extractor"):
        monkeypatch.setattr(f"histograph.{module}.offered_precisions", lambda _: ("bf16", "fp32", "int8"))
    return processor


@pytest.fixture
def extract(tmp_path, tiny):
    slide = slide_file(tmp_path / "a.tiff")

    def run(out, **settings):
        result = histograph.extract(slide, out=tmp_path / out, encoder=tiny, runtime="openvino", **settings)
        return result, read_bag(result.file("a"))

    return run


@pytest.mark.parametrize("precision", ["auto", "bf16", "int8"])
def test_a_faulty_precision_ends_in_fp32_features_that_say_so(processor, extract, tmp_path, caplog, precision):
    processor.is_faulty = True
    (result, bag), (_, exact) = extract("f", precision=precision), extract("exact", precision="fp32")
    assert np.array_equal(bag.features, exact.features)
    assert (result.precision, bag.recipe) == ("fp32", exact.recipe)
    assert caplog.text.count(FELL_BACK) == 1
    assert not list((tmp_path / "f").glob("*.calibration"))
    assert extract("f", precision="auto" if precision == "int8" else precision)[0].unchanged == ["a"]


def test_a_pass_spares_later_runs_the_check_unless_they_are_long(processor, extract, monkeypatch):
    assert extract("first")[1].recipe.precision == "bf16"
    extract("first"), extract("second")
    assert processor.loaded == ["bf16", "fp32", "bf16"]
    processor.is_faulty = True
    with monkeypatch.context() as patch:
        patch.setattr("histograph.features.pipeline._TILES_WORTH_A_CHECK", 2)
        assert extract("long")[1].recipe.precision == "fp32"
    assert extract("after")[1].recipe.precision == "fp32"


def test_a_pass_does_not_outlive_its_compilation(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOGRAPH_CACHE", str(tmp_path))
    record = openvino_runtime.OpenVinoRuntime(find_encoder(tiny), "fp32", None).check_record
    record.touch()
    next(tmp_path.glob("*.blob")).unlink()
    openvino_runtime.OpenVinoRuntime(find_encoder(tiny), "fp32", None)
    assert not record.exists()


def test_an_int8_archive_keeps_working_where_int8_is_faulty(processor, tiny, tmp_path, caplog):
    images = [image_file(tmp_path / f"in/{n}.png", n, colour, 256) for n, colour in enumerate((PINK, PURPLE, PINK))]
    histograph.extract(images, out=tmp_path / "int8", encoder=tiny, precision="int8")
    histograph.index_add(tmp_path / "archive", tmp_path / "int8")
    processor.is_faulty = True
    (tmp_path / "int8.passed").unlink()  # as on another machine
    query = shutil.copy(images[1], tmp_path / "query.png")
    search = histograph.search(tmp_path / "archive", query, include_own=True)
    assert not search.failures
    assert search.answers[0].hits[0].id == "1"
    assert FELL_BACK in caplog.text


@pytest.mark.parametrize(("precision", "scale"), [("bf16", 1), ("fp16", 1), ("fp16", 1e6)])
def test_autocast_is_checked_once_among_the_threads_of_a_worker(tiny, monkeypatch, caplog, precision, scale):
    """CUDA's logic, on the CPU. Activations of a million overflow fp16."""

    def build(encoder):
        network = build_network(encoder)
        network.std /= scale
        return network

    monkeypatch.setattr(torch_runtime, "build_network", build)
    monkeypatch.setattr("histograph.features.extractor.offered_precisions", lambda _: (precision, "fp32"))
    half, exact = (
        pickle.loads(pickle.dumps(Extractor(find_encoder(tiny), Tiler(TilingSettings()), "reference", each)))
        for each in (precision, "fp32")
    )
    half.seconds_a_tile()
    assert FELL_BACK not in caplog.text
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(half.encode, [TILES] * 4))
    assert [np.array_equal(each, exact.encode(TILES)) for each in found] == [scale > 1] * 4
    assert caplog.text.count(FELL_BACK) == (scale > 1)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_hardening_trains_in_bf16_only_if_that_agrees(tiny, tmp_path, is_faulty):
    torch.manual_seed(0)
    network, autocast = build_network(find_encoder(tiny)), []

    def watch(module, inputs):
        autocast.append(torch.is_autocast_enabled("cpu"))
        return inputs[0].flip(2) if is_faulty and autocast[-1] else None

    network.register_forward_pre_hook(watch)
    slides = [SimpleNamespace(pixels=TILES[number::2], taught=[]) for number in range(2)]
    lessons = Lessons.of(slides, np.arange(2), SimpleNamespace(names="ab"))
    student = Student(network, 2, 64, 2, "cpu", half=True)
    steps = student.train(lessons, 1e-9, 0, tmp_path / "checkpoint", lambda *_: None).steps
    assert autocast[-1] != is_faulty
    assert network.backbone.bn1.num_batches_tracked == steps == 1
