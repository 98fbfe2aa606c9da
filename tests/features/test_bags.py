from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch

from histograph import InputError
from histograph.features.reading import read_bag
from histograph.features.recipe import Declaration, Recipe, shared_recipe

OURS = Recipe(384, "dinov2-small", "aa", None, "p", "bf16", None, 0.625, 256, 0.1)


def test_bare_bags_keep_their_dotted_ids(tmp_path):
    values = np.arange(6, dtype=np.float16).reshape(2, 3)
    np.save(tmp_path / "a.1.npy", values)
    torch.save(torch.from_numpy(values).bfloat16(), tmp_path / "a.2.pt")
    for name in ("a.1.npy", "a.2.pt"):
        bag = read_bag(tmp_path / name)
        assert (bag.id, bag.coords, bag.recipe, bag.features.tolist()) == (name[:3], None, Recipe(3), values.tolist())


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.zeros((0, 4)), "no tiles"),
        (np.array([[np.nan]]), "NaN"),
        (np.zeros((2, 2, 2)), "shape"),
        (np.array([{}]), "cannot be read"),
    ],
)
def test_unusable_bags_are_named(tmp_path, values, cause):
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(InputError, match=rf"a\.npy.*{cause}"):
        read_bag(tmp_path / "a.npy")


def test_a_newer_format_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["features"], file.attrs["histograph_format_version"] = np.ones((1, 2)), 99
    with pytest.raises(InputError, match="newer"):
        read_bag(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"weights_sha256": "bb"}, "weights bb"),
        ({"encoder": None, "weights_sha256": None}, "encoder unknown"),
        ({"width": 768}, "width 768, not 384"),
        ({"mpp": 0.5}, "scale 0.5"),
        ({"mpp": None}, "scale unknown.*--slide-mpp"),
        ({"tile_px": 224}, "224 px"),
        ({"precision": "int8", "calibration": "cc"}, "int8"),
    ],
)
def test_a_difference_is_named_and_so_is_the_odd_file(change, named):
    with pytest.raises(InputError, match=named):
        replace(OURS, **change).require(OURS, "a.h5")
    with pytest.raises(InputError, match=r"^odd\.h5"):
        shared_recipe({"odd.h5": replace(OURS, **change), "b.h5": OURS, "c.h5": OURS})


def test_what_is_interchangeable():
    assert replace(OURS, precision="fp32").differences(OURS) == []
    assert Declaration("DINOv2-small", 0.625).complete(Recipe(384)).differences(OURS) == []
    assert Declaration("resnet50", 1.0).complete(OURS) == OURS
