"""Time and memory of `histograph train` up to PANDA's size, and on ten times as many small bags. All are synthetic.

Each run is the whole command, on one fold of five and for two epochs; further folds and epochs repeat that work.
Memory is the peak of what is not a mapped file. The largest run needs 20 GB of disk.
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from bags import PANDA_SLIDES, synthetic_cohort
from common import arguments, row

SIZES = [(1062, 300), (PANDA_SLIDES, 300), (PANDA_SLIDES, 30), (10 * PANDA_SLIDES, 30)]


def one_fold(path, slides):
    rows = (f"{n:06},{n // 6 % 5 > 0},False,{n // 6 % 5 == 0}\n" for n in range(slides))
    path.write_text(",train,val,test\n" + "".join(rows))
    return path


def seconds_and_peak(command):
    start, peak, process = time.perf_counter(), 0, subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max([peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("RssAnon"))])
        time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - start, peak // 1024


def main():
    work = arguments(__doc__, needs_data=False).parse_args().work / "bags"
    row("bags", "tiles in each", "seconds", "ms a bag", "peak MB")
    for slides, tiles in SIZES:
        cohort = synthetic_cohort(work, slides, tiles)
        shutil.rmtree(out := work / "model", ignore_errors=True)
        call = [sys.executable, "-m", "histograph", "train", cohort, "--labels", cohort / "labels.csv", "--out", out]
        seconds, peak = seconds_and_peak([*call, "--epochs", "2", "--splits", one_fold(work / "fold.csv", slides)])
        row(slides, tiles, round(seconds), round(1000 * seconds / slides, 1), peak)


if __name__ == "__main__":
    main()
