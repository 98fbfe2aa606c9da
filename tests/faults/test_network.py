"""Every test runs under the watch in tests/watch. These add a fresh process, a published encoder, and a control."""

import os
import subprocess
import sys

import pytest
from making import image_file, pretrained

from histograph.parallel.helper import Helper

DOCUMENTATION_ADDRESS = "192.0.2.1"


def test_the_watch_notices_here_and_in_helpers(network_record):
    event = "socket.connect", None, (DOCUMENTATION_ADDRESS, 80)  # only the announcement: there is no socket
    helper = Helper()
    for announce in (sys.audit, lambda *arguments: helper.call(sys.audit, *arguments)):
        with pytest.raises(OSError, match="beyond loopback"):
            announce(*event)
    helper.stop()
    assert network_record.read_text().count(DOCUMENTATION_ADDRESS) == 2
    network_record.unlink()


def test_cached_weights_need_no_network_from_the_first_import_on(tmp_path, network_record):
    pretrained("resnet18-short")
    for number in range(2):
        image_file(tmp_path / "in" / f"{number}.png", number)
    program = """
import histograph, importlib, pkgutil
histograph.extract("in", out="f", encoder="resnet18-short")
histograph.index_add("archive", "f")
assert histograph.search("archive", "in/0.png").answers[0].hits
for module in pkgutil.walk_packages(histograph.__path__, "histograph."):
    if module.name != "histograph.__main__":
        importlib.import_module(module.name)
import nncf
"""
    hidden = ("proxy", "offline", "telemetry", "do_not_track")  # these would hide or prevent an attempt
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith(hidden) and key != "CI"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True, timeout=300)
    assert not network_record.exists()
