import subprocess
import sys
from pathlib import Path

import pytest
from making import graded_bags, slide_file


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize(("command", "kills"), [("extract", 20), ("train", 30), ("index", 50)])
def test_after_a_kill_nothing_is_half_written_and_a_rerun_ends_the_same(tmp_path, tiny, monkeypatch, command, kills):
    for threads in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):  # pools of threads do not survive a fork
        monkeypatch.setenv(threads, "1")
    if command == "extract":
        for number in range(6):
            slide_file(tmp_path / "in" / f"{number}.tiff", number)
    else:
        graded_bags(tmp_path / "in", 12)
    call = [
        sys.executable,
        Path(__file__).with_name("killing.py"),
        command,
        tmp_path / "in",
        tmp_path,
        str(kills),
        tiny,
    ]
    assert int(subprocess.run(call, check=True, stdout=subprocess.PIPE, timeout=400).stdout) >= kills
