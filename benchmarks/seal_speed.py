"""`histograph verify` beside `sha256sum`, as commands on the same cached files: the public data, and large files."""

import os
import shutil
import subprocess
import sys
import time

from common import arguments, row

import histograph


def seconds(command):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    args = arguments(__doc__).parse_args()
    work = args.work / "seals"
    shutil.rmtree(work, ignore_errors=True)
    keys = histograph.keygen(out=work / "key")
    shutil.copytree(args.data, work / "public data", copy_function=shutil.copyfile)
    for name, count, megabytes in (("one slide", 1, 500), ("a few slides", 8, 100)):
        (work / name).mkdir()
        for number in range(count):
            (work / name / f"{number}.svs").write_bytes(os.urandom(1 << 20) * megabytes)
    row("files", "count", "MB", "sha256sum, s", "verify, s", "ratio of times")
    for folder in sorted(path for path in work.iterdir() if path.is_dir()):
        files = [path for path in folder.rglob("*") if path.is_file()]
        folder.chmod(0o755)
        histograph.seal(folder, key=keys.private)
        peer = seconds(["sha256sum", *files])
        ours = seconds([sys.executable, "-m", "histograph", "verify", folder, "--key", keys.public])
        row(folder.name, len(files), sum(file.stat().st_size for file in files) >> 20, peer, ours, ours / peer)
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
