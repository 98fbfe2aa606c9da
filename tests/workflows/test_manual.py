import re
import shlex

from making import PINK, PURPLE, manual_blocks, slide_file

from histograph.cli import main
from histograph.robustness.hardening import student


def test_the_manuals_examples_run(tmp_path, tiny, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(student, "Progress", lambda seconds, real=student.Progress: real(0.5))
    for prefix, numbers in (("", range(10)), ("new-", range(10, 12))):
        for n in numbers:
            slide_file(tmp_path / f"{prefix}slides" / f"{n}.tiff", n, colour=(PINK, PURPLE)[n % 2])
        rows = "".join(f"{n},{('benign', 'tumour')[n % 2]}\n" for n in numbers)
        (tmp_path / f"{prefix}labels.csv").write_text(f"slide_id,label\n{rows}")
    pages = ("cohorts.md", "extraction.md", "grading.md", "sharing.md", "search.md", "auditing.md", "defences.md")
    commands = [line for page in pages for block in manual_blocks(page, "sh") for line in block.splitlines()]
    assert len(commands) >= 9
    for command in commands:
        # Only to be quick: a tiny encoder, and few epochs.
        quick = ["--epochs", "1"] if " train " in command else []
        quick += ["--encoder", tiny] if re.search(" extract | inspect | index (add|evaluate) ", command) else []
        quick += ["--encoder", tiny] * ("h encoders compare " in command)
        quick += ["--steps", "1", "--restarts", "1", "--queries", "1"] * bool(re.search("h (attack|audit) ", command))
        quick += ["--attack", "fgsm@2/255"] * ("h audit " in command)
        quick += ["--encoder", tiny, "--attack", "noise", "--model", "mean", "--epochs", "1"] * (
            "h compare " in command
        )
        quick += ["--encoder", tiny, "--model", "mean"] * ("h harden " in command)
        assert main(shlex.split(command)[1:] + quick) == 0, command
    capsys.readouterr()
    (program,) = manual_blocks("python.md", "python")
    exec(re.sub(r"(?m)^logging\..*", "", program))
    assert "11 tumour" in capsys.readouterr().out
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(*manual_blocks("viewer.md", "python"))
    assert "11 ungraded" in capsys.readouterr().out
