import inspect
import json
import re
import subprocess
import sys

import pytest
from making import graded_bags, pretrained, slide_file

import histograph
from histograph.cli import main
from histograph.cli.arguments import build_parser
from histograph.robustness.hardening import student
from histograph.storage import atomic_path


def leaves(parser):
    nested = [action for action in parser._actions if isinstance(action.choices, dict)]
    return [leaf for sub in nested[0].choices.values() for leaf in leaves(sub)] if nested else [parser]


@pytest.mark.parametrize("parser", leaves(build_parser()), ids=lambda parser: parser.prog)
def test_each_command_has_exactly_its_python_calls_parameters(parser):
    parameters = inspect.signature(getattr(histograph, parser.get_default("call"))).parameters
    assert {action.dest for action in parser._actions} - {"help", "json", "quiet"} == set(parameters)


def test_help_imports_nothing_heavy():
    output = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "histograph", "--help"], capture_output=True, text=True
    )
    assert "extract" in output.stdout
    assert "numpy" not in output.stderr


def test_exit_status_and_streams(tmp_path, tiny, capsys):
    slide_file(tmp_path / "in" / "a.tiff")
    call = ["extract", str(tmp_path / "in"), "--out", str(tmp_path / "f"), "--encoder", tiny]
    assert main(call) == 0
    assert "1 extracted" in capsys.readouterr().out
    (tmp_path / "in" / "b.svs").touch()
    assert main([*call, "--json"]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["unchanged"] == ["a"]
    assert "b.svs" in printed.err
    assert main([*call, "--tile", "1"]) == 2
    assert main(["extract", str(tmp_path / "nowhere"), "--out", str(tmp_path / "f")]) == 2


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_each_command_reports_for_people_and_as_json(tmp_path, capsys, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    graded_bags(tmp_path / "a", 24), graded_bags(tmp_path / "b", 6, prefix="n", seed=1)
    for call, expected in {
        "train a --labels a/labels.csv --out m --folds 2 --epochs 1 --site-column site": "kappa",
        "predict m b --out p": "n05",
        "evaluate m b --labels b/labels.csv --out e": "accuracy",
        "inspect a --labels a/labels.csv": "without_label" if flags else "patients",
        "export b --to clam --out x": "h5_files",
        "encoders": "Apache-2.0",
        "attacks": "meta-gradient",
        "attack m b --attack features --budget 50% --labels b/labels.csv --out t": "kappa",
        "audit m b --labels b/labels.csv --out u --attack random-edges@0.1 outvote@1 --steps 2": "worst-case",
        "compare a --labels a/labels.csv --out c --model mean --attack feature-noise --seeds 1 --epochs 1": "both",
        "keygen --out k": "k.pub",
        "seal m --key k": "histograph.seal",
        "verify m --key k.pub": "changed",
        "index add r a --labels a/labels.csv --method whitened": "added",
        "index remove r s00": "removed",
        "index refit r --method default": "validation",
        "index info r": "site",
        "index evaluate a --labels a/labels.csv --out v --method nearest whitened --folds 2": "by patient",
        "search r b/n05.h5 -k 2 --where site=A --region 0,0,512,512": "n05",
    }.items():
        assert main(call.split() + flags) == 0
        printed = capsys.readouterr().out
        assert expected in (str(json.loads(printed)) if flags else printed)


def test_the_demo(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(student, "Progress", lambda seconds, real=student.Progress: real(2))
    pretrained("resnet18")
    assert main(["demo", str(tmp_path / "demo")]) == 0
    printed = capsys.readouterr().out
    pictures = list((tmp_path / "demo").glob("predictions/heatmaps/*.png"))
    assert len(pictures) == 3
    assert all(str(picture) in printed for picture in pictures)
    assert "synthetic-high-grade  high grade" in printed
    assert str(tmp_path / "demo" / "search.png") in printed
    assert re.search(r"grade +high grade +benign\n", printed)
    assert re.search(r"referred as .*looks tampered with", printed)
    assert "names the slide as changed" in printed
    assert main(["demo", str(tmp_path)]) == 1


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_path(tmp_path / "a") as partial:
        partial.write_text("ne")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
