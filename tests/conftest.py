import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from making import encoder_folder

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the models here are tiny; more threads only wait for each other


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HISTOGRAPH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data():
    """The public data sets, which are not part of the project."""
    if not os.environ.get("HISTOGRAPH_TEST_DATA"):
        pytest.skip("HISTOGRAPH_TEST_DATA is not set")
    return Path(os.environ["HISTOGRAPH_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny encoder with random weights, named as a user names a model folder."""
    return str(encoder_folder(tmp_path_factory.mktemp("encoder")))
