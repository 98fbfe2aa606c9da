"""`verify` beside `sha256sum`, on the same cached files."""

import subprocess

from races.stage import Lap, best_of, command

import histograph


def race(stage):
    keys = histograph.keygen(out=stage.empty() / "key")
    for count, megabytes in ((1, 500), (8, 100), (1000, 0.2)):
        folder = stage.empty()
        files = [folder / f"{number}.svs" for number in range(count)]
        for file in files:
            file.write_bytes(stage.rng.bytes(100_000) * round(10 * megabytes))
        histograph.seal(folder, key=keys.private)
        name, theirs = f"{count:,} × {megabytes} MB", best_of(2, subprocess.check_output, ["sha256sum", *files])
        yield Lap(name, "Python", best_of(2, histograph.verify, folder, key=keys.public), "sha256sum", theirs)
        yield Lap(name, "command", command("verify", folder, "--key", keys.public), "sha256sum", theirs)
