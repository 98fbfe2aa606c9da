import os
import shutil

import httpx
import pytest
from making import PINK, PURPLE, image_file, slide_file

import histograph

ODD_NAME = '<img src=x onerror="alert(1)"> #1 é'


@pytest.fixture(scope="session")
def lab(tmp_path_factory, tiny):
    """A model and an archive of `old`, two slides to grade, and what the viewer must cope with or keep back."""
    root = tmp_path_factory.mktemp("lab")
    for n in range(10):
        slide_file(root / ("old" if n else "elsewhere") / f"{n}.tiff", n, colour=(PINK, PURPLE)[n % 2])
    rows = "".join(f"{n},{('benign', '<b>tumour')[n % 2]},{'AB'[n // 5]}\n" for n in range(10))
    (root / "labels.csv").write_text(f"slide_id,label,site\n{rows}")
    histograph.extract([root / "old", root / "elsewhere"], out=root / "features", encoder=tiny)
    histograph.train(root / "features", labels=root / "labels.csv", out=root / "model", folds=2, epochs=2)
    histograph.index_add(root / "archive", root / "features", labels=root / "labels.csv")
    slide_file(root / "new/pink.tiff", 20), slide_file(root / f"new/{ODD_NAME}.tiff", 21, colour=PURPLE)
    (root / "new/broken.svs").write_text("not a slide")
    (root / "new/link.tiff").symlink_to(root / "elsewhere/0.tiff")
    shutil.copy(image_file(root / "query.png", 30, PURPLE), root / "new/pinkLabel.png")
    (root / "old" / os.fsdecode(b"z\xe9.svs")).touch()
    return root


@pytest.fixture
def link(lab, tmp_path):
    given = {"slides": [lab / "new", lab / "old"], "model": lab / "model", "archive": lab / "archive"}
    with histograph.viewer_running(**given, port=0, out=tmp_path / "viewer") as link:
        yield link


@pytest.fixture
def client(link):
    origin, _, token = link.partition("/?token=")
    with httpx.Client(
        base_url=f"{origin}/api", headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=120
    ) as client:
        yield client
