"""Kills one command again and again, in forked children so that nothing is imported twice. Prints how often.

Half of the kills come after a random time, and half at a random one of the command's operations on files.
"""

import importlib
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import h5py
import torch
from tqdm import tqdm

import histograph
from histograph.grading import optimisation
from histograph.reports import training_page

FILE_OPERATIONS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "sqlite3.connect"}
torch.set_num_threads(1)
tqdm.monitor_interval = 0
tqdm.set_lock(threading.RLock())  # its own is shared by forks, so a child killed holding it would block the rest
optimisation.SECONDS_BETWEEN_CHECKPOINTS = 0
training_page.as_png = lambda _: b""  # drawing is slow, and writes nothing


def features_in(out):
    found = {}
    for path in out.glob("*.h5"):
        with h5py.File(path) as file:
            found[path.name] = {name: file[name][:].tolist() for name in file}, file.attrs["source_sha256"]
    return found


def model_in(out):
    from histograph.grading.grader import Grader

    if (out / "model.json").exists():
        Grader.load(out)
    return {path.name: path.read_bytes().hex() for path in out.glob("[!.]*") if path.suffix != ".html"}


def archive_in(out):
    try:
        answers = histograph.search(out, next(Path(INPUTS).glob("*.h5")), k=9, level="tile").answers
    except histograph.InputError as error:
        assert "nothing has been added" in error.cause
        return {}
    return {"hits": repr(answers), "cases": histograph.index_info(out).cases}


COMMAND, INPUTS, WORK, KILLS, ENCODER = sys.argv[1:]
LABELS = Path(INPUTS, "labels.csv")
run, contents = {
    "extract": (lambda out: histograph.extract(INPUTS, out=out, encoder=ENCODER), features_in),
    "train": (lambda out: histograph.train(INPUTS, labels=LABELS, out=out, folds=2, epochs=2), model_in),
    "index": (lambda out: histograph.index_add(out, INPUTS, labels=LABELS, method="whitened"), archive_in),
}[COMMAND]


def in_a_child(work, out, fatal_seconds=None, fatal_operation=None):
    """What `work` returned, with its time and its operations under `out`. None if it was killed."""
    answer = Path(WORK, "answer.json")
    if (child := os.fork()) == 0:
        operations, started = [], time.monotonic()

        def count(event, arguments):
            if event in FILE_OPERATIONS and str(out) in str(arguments[0]):
                operations.append(event)
                if len(operations) == fatal_operation:
                    os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(count)
            signal.setitimer(signal.ITIMER_REAL, fatal_seconds or 0)  # unhandled, it ends the process as SIGKILL does
            result = work(out)
            assert not getattr(result, "failures", None), result
            answer.write_text(json.dumps([result, time.monotonic() - started, len(operations)], default=str))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL, -signal.SIGALRM)
    return None if status else json.loads(answer.read_text())


def main():
    if COMMAND == "extract":  # OpenVINO's threads would not survive a fork
        importlib.import_module("histograph.workflows.extraction")
        assert in_a_child(run, Path(WORK, "compiled"))
    else:
        import faiss

        faiss.omp_set_num_threads(1)
        run(Path(WORK, "imported"))
    _, seconds, operations = in_a_child(run, whole := Path(WORK, "whole"))
    expected, rng, kills, out = contents(whole), random.Random(0), 0, Path(WORK, "killed")
    assert expected
    while kills < int(KILLS):
        for _ in range(2):  # the run that carries on is killed too
            moment = (rng.uniform(0.01, seconds), None) if kills % 2 else (None, rng.randint(1, operations))
            kills += in_a_child(run, out, *moment) is None
            assert contents(out).items() <= expected.items(), f"half-written at {moment}"
        assert in_a_child(run, out)
        assert contents(out) == expected, f"another result after {moment}"
        assert not list(out.rglob("*.partial"))
        shutil.rmtree(out)
    print(kills)


main()
