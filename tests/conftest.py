import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from making import encoder_folder

from histograph.cohort import seen

WATCH = Path(__file__).with_name("watch")

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
runpy.run_path(str(WATCH / "sitecustomize.py"))
seen.SCRYPT_COST = 16  # a record holds its own cost, and one test checks the real one
torch.set_num_threads(1)  # the models here are tiny; more threads only wait for each other


@pytest.fixture(autouse=True)
def network_record():
    """No test, and so no command, may reach beyond loopback. `making.downloading` is the exception."""
    yield (record := Path(os.environ["NETWORK_RECORD"]))
    attempts = record.read_text() if record.exists() else ""
    record.unlink(missing_ok=True)
    assert not attempts


@pytest.fixture(scope="session", autouse=True)
def own_surroundings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(WATCH)
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        patch.setenv("NETWORK_RECORD", str(tmp_path_factory.mktemp("network") / "attempts"))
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
