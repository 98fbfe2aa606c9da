import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import closing

import distributed
import numpy as np
import pytest
from making import PINK, PURPLE, manual_blocks, read_csv, slide_file
from other_processors import OtherProcessors, gpu_and_process, remove_and_carry_on, unless_on_gpu_3

import histograph
from histograph import HistographError, InputError, UsageError
from histograph.features.extractor import settle_extractor
from histograph.features.reading import read_bag
from histograph.features.tiler import Tiler
from histograph.parallel.gpu_workers import GpuWorkers
from histograph.parallel.workers import WorkerLost, pack, run_packed
from histograph.slides.tiling import TilingSettings

SLIDES = 24


@pytest.fixture(scope="module")
def cohort(tmp_path_factory, tiny):
    """Slides, their features from a local run, and a model of the first twelve."""
    root = tmp_path_factory.mktemp("cohort")
    for n in range(SLIDES):
        slide_file(
            root / ("slides/old" if n < 12 else "slides/new" if n < 16 else "slides") / f"{n}.tiff",
            n,
            colour=(PINK, PURPLE)[n % 2],
        )
    (root / "labels.csv").write_text("slide_id,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(SLIDES)))
    histograph.extract(root / "slides", out=root / "local", encoder=tiny)
    old = [root / "local" / f"{n}.h5" for n in range(12)]
    histograph.train(old, labels=root / "labels.csv", out=root / "model", folds=2, epochs=1)
    return root


@pytest.fixture(scope="module")
def cluster():
    """A scheduler, and a way to start workers for it in processes of their own."""
    workers = []
    with distributed.LocalCluster(0, host="127.0.0.1", protocol="tcp", dashboard_address="127.0.0.1:0") as scheduler:

        def start(count):
            options = "--host 127.0.0.1 --nthreads 2 --no-nanny --no-dashboard --dashboard-address 127.0.0.1:0"
            call = [sys.executable, "-m", "dask", "worker", scheduler.scheduler_address, *options.split()]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            workers[:] = [worker for worker in workers if worker.poll() is None]
            workers.extend(subprocess.Popen(call, cwd="/", env=environment) for _ in range(count - len(workers)))
            scheduler.wait_for_workers(count, 120)
            return workers

        yield scheduler, start
        for worker in workers:
            worker.kill(), worker.wait()


def assert_same_features(local, other):
    assert sorted(path.name for path in other.glob("*.h5")) == sorted(path.name for path in local.glob("*.h5"))
    for path in local.glob("*.h5"):
        a, b = read_bag(path), read_bag(other / path.name)
        assert (a.recipe, a.source, a.coords.tolist()) == (b.recipe, b.source, b.coords.tolist())
        assert np.array_equal(a.features, b.features)
    assert not list(other.rglob("*.partial"))


def test_features_equal_a_local_runs_though_a_worker_is_killed(cohort, cluster, tiny, tmp_path, monkeypatch):
    scheduler, start = cluster
    victim, done_at_the_kill = start(2)[0], []

    def kill_midway():
        while len(done := list(tmp_path.glob("f/*.h5"))) < 3:
            time.sleep(0.002)
        victim.kill(), done_at_the_kill.append(len(done)), victim.wait()

    (killer := threading.Thread(target=kill_midway, daemon=True)).start()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.svs").touch()
    result = histograph.extract(
        [cohort / "slides", "bad.svs"], out="f", encoder=tiny, scheduler=scheduler.scheduler_address
    )
    killer.join(10)
    assert 3 <= done_at_the_kill[0] < SLIDES - 4
    assert (len(result.extracted), [failure.source for failure in result.failures]) == (SLIDES, ["bad.svs"])
    assert_same_features(cohort / "local", tmp_path / "f")


def test_grades_and_audits_equal_a_local_runs(cohort, cluster, tmp_path):
    scheduler, start = cluster
    start(1)
    attacks = {"attack": ["fgsm@4/255", "meta-gradient@0.5", "features@0.25"], "steps": 2, "restarts": 1}
    for name, where in (("here", None), ("there", scheduler)):
        call = cohort / "model", cohort / "slides/new"
        assert not histograph.predict(*call, out=tmp_path / name, scheduler=where).failures
        audit = histograph.audit(*call, labels=cohort / "labels.csv", out=tmp_path / name, scheduler=where, **attacks)
        assert not audit.failures
    for table in ("predictions.csv", "tiles/12.csv", "audit.csv", "worst-cases.csv"):
        assert read_csv(tmp_path / "here" / table) == read_csv(tmp_path / "there" / table)
    assert len(list(tmp_path.glob("there/heatmaps/*.png"))) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_the_manuals_slurm_example_runs_over_tls(cohort, tiny, tmp_path, monkeypatch, capsys):
    for name, script in {"sbatch": 'setsid bash -c "$(cat $1)" >>log 2>&1 & echo $!', "scancel": "kill -- -$1"}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "slides").symlink_to(cohort / "slides/new")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    (program,) = manual_blocks("clusters.md", "python")
    for written, here in {"ib0": "lo", "jobs=16": "jobs=1", "out=": f"encoder={tiny!r}, out="}.items():
        program = program.replace(written, here)
    exec(program, names := {})
    assert "4 extracted" in capsys.readouterr().out
    assert names["cluster"].scheduler_address.startswith("tls://127.0.0.1")


def test_a_scheduler_that_cannot_be_used_is_named(cohort, tiny, tmp_path, monkeypatch):
    def extract(scheduler):
        histograph.extract(cohort / "slides", out=tmp_path, encoder=tiny, scheduler=scheduler)

    with pytest.raises(UsageError, match="tcp://HOST:PORT"):
        extract("nonsense://x")
    with pytest.raises(InputError, match="no such scheduler file"):
        extract(tmp_path / "scheduler.json")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(UsageError, match=r"pip install .*\[cluster\]"):
        extract("tcp://127.0.0.1:1")


def test_a_worker_that_does_not_share_the_folder_does_nothing(tmp_path):
    with pytest.raises(HistographError, match="file system that all workers share"):
        run_packed(pack(len, tmp_path / "elsewhere" / "beacon"), b"")


def test_each_gpu_gets_one_process_and_a_lost_one_is_replaced(tmp_path):
    with closing(GpuWorkers(["3", "5"], tmp_path)) as workers:
        answers = dict(workers.each(gpu_and_process, {str(n): 0.2 for n in range(8)}))
        assert sorted(gpu for gpu, _ in set(answers.values())) == ["3", "5"]
        assert "died" in dict(workers.each(os._exit, {"fatal": 1}))["fatal"].cause
        assert dict(workers.each(abs, {"a": -1, "b": -2})) == {"a": 1, "b": 2}
        assert dict(workers.each(unless_on_gpu_3, dict(zip("abcd", range(4), strict=True)))) == {
            "a": 0,
            "b": 1,
            "c": 2,
            "d": 3,
        }
        assert len(workers.ask_each(os.getpid)) == 1


def test_a_slide_that_kills_its_workers_does_not_take_its_share_along(cohort, tiny, tmp_path, monkeypatch):
    class Fragile(OtherProcessors):
        are_elsewhere = True

        def each(self, work, items):
            return ((name, WorkerLost.on(name) if "13" in share else work(share)) for name, share in items.items())

    monkeypatch.setattr("histograph.features.extraction._FEWEST_SHARES", 1)
    monkeypatch.setattr("histograph.workflows.inputs.open_workers", lambda *_: Fragile([("fp32",)]))
    result = histograph.extract(cohort / "slides/new", out=tmp_path, encoder=tiny)
    assert (result.extracted, [failure.source[-7:] for failure in result.failures]) == (["12", "14", "15"], ["13.tiff"])


def test_the_work_of_a_run_that_has_ended_stops(tmp_path):
    (beacon := tmp_path / "beacon").touch()
    with pytest.raises(HistographError, match="cannot see"):
        run_packed(pack(remove_and_carry_on, beacon), pickle.dumps(beacon))


def test_several_gpus_give_the_features_of_one(cohort, tiny, tmp_path, monkeypatch):
    """The helpers find no such GPUs, and so encode on the processor."""
    monkeypatch.setattr("histograph.workflows.inputs.usable_gpus", lambda *_: ["98", "99"])
    assert (
        len(histograph.extract(cohort / "slides", out=tmp_path, encoder=tiny, runtime="openvino").extracted) == SLIDES
    )
    assert_same_features(cohort / "local", tmp_path)


@pytest.mark.parametrize(
    ("offers", "settled"),
    [
        ([("bf16", "fp32", "int8"), ("bf16", "fp32")], "bf16"),
        ([("bf16", "fp32", "int8"), ("fp32", "int8")], "fp32"),
        ([("bf16", "fp32"), ("fp16", "fp32")], "fp32"),
    ],
)
def test_the_precision_is_one_that_every_worker_has(tiny, tmp_path, offers, settled):
    from histograph.encoders.encoder import find_encoder

    call = find_encoder(tiny), Tiler(TilingSettings()), {}, tmp_path
    assert settle_extractor(*call, "auto", "auto", workers=OtherProcessors(offers)).precision == settled
    with pytest.raises(UsageError, match="every processor"):
        settle_extractor(*call, "int8", "auto", workers=OtherProcessors([*offers, ("fp32",)]))


def test_a_late_worker_without_the_precision_still_fits_the_cohort(cohort, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("histograph.workflows.inputs.open_workers", lambda *_: OtherProcessors([("fp16", "fp32")]))
    call = {"inputs": cohort / "slides/new", "out": tmp_path, "encoder": tiny, "runtime": "openvino"}
    assert histograph.extract(**call).precision == "fp16"
    recipe = read_bag(tmp_path / "12.h5").recipe
    assert (recipe.precision, recipe.differences(read_bag(cohort / "local/12.h5").recipe)) == ("fp32", [])
    assert len(histograph.extract(**call).unchanged) == 4
