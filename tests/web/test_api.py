import io
import json
import signal
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
import tifffile
from making import image_file, slide_file, stained
from PIL import Image

import histograph
from histograph.progress import still_working
from histograph.slides.opening import open_slide
from histograph.slides.slide import Box
from histograph.slides.writing import write_pyramid
from histograph.slides.zooming import ZoomTiles
from histograph.web import grading_desk
from histograph.web.jobs import Worker

AS_BYTES = {"Content-Type": "application/octet-stream"}


def key_of(client, name):
    (row,) = client.get("slides", params={"name": name}).json()["rows"]
    return row["key"]


def until(find):
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def grade(client, keys):
    client.post("grading", json={"keys": keys}).raise_for_status()
    until(lambda: (progress := client.get("grading").json())["current"] is None and not progress["waiting"])


def assert_tiles_show_the_slide(path, stored):
    with open_slide(path) as slide:
        tiles = ZoomTiles(open_slide(path))
        assert (tiles._levels is not None) == stored
        for power in range(tiles.top_power + 1):
            span = tiles.side << power
            for column, row in ((0, 0), np.array(slide.size) // 2 // span, (np.array(slide.size) - 1) // span):
                found = Image.open(io.BytesIO(tiles.jpeg(power, int(column), int(row)))).convert("RGB")
                expected = Image.fromarray(slide.read(Box(column * span, row * span, span, span), found.size))
                assert found.size == (tiles.side, tiles.side)
                assert np.abs(np.subtract(found.reduce(8), expected.reduce(8), dtype=int)).mean() < 2, (
                    power,
                    column,
                    row,
                )
        assert not tiles.has(0, -1, 0)
        tiles.close()


@pytest.mark.parametrize("kind", ["jpeg", "zlib", "png", "one level"])
def test_zoom_tiles_show_what_the_slide_holds_at_every_level(tmp_path, kind):
    pixels, path = stained(1100, 4300, grain=60, contrast=40), tmp_path / ("a.png" if kind == "png" else "a.tiff")
    if kind == "png":
        Image.fromarray(pixels).save(path, compress_level=1)
    elif kind == "one level":
        tifffile.imwrite(
            path,
            pixels,
            tile=(240, 240),
            compression="jpeg",
            compressionargs={"outcolorspace": "rgb"},
            photometric="rgb",
            subsampling=(1, 1),
            metadata=None,
        )
    else:
        write_pyramid(path, pixels, 0.5, kind)
    assert_tiles_show_the_slide(path, kind in ("jpeg", "one level"))


def test_zoom_tiles_of_real_scans(data):
    assert_tiles_show_the_slide(data / "slides/CMU-1-Small-Region.svs", True)
    assert_tiles_show_the_slide(next(data.glob("panda/train_images/*")), True)


def test_every_route_needs_the_token_and_the_viewers_own_host_and_origin(client, link):
    description, origin = client.get("openapi.json").json(), link.partition("/?")[0]
    routes = [(method, path) for path, methods in description["paths"].items() for method in methods]
    assert len(routes) > 20
    with httpx.Client(base_url=origin, trust_env=False) as stranger:
        for method, path in [*routes, ("post", "/"), ("get", "/other"), ("get", "/api/openapi.json")]:
            assert stranger.request(method, path, params={"token": "é"}).status_code == 401
        page = stranger.get(link)
        assert "default-src 'self'" in page.headers["content-security-policy"]
        assert stranger.get(link.replace("/?", "/api/overview?")).status_code == 200
        assert not stranger.cookies
        assert stranger.get("/api/overview").status_code == 401
        assert stranger.get("/").content == page.content
        assert stranger.get("/", headers={"Host": "viewer.example"}).status_code == 403
    for name, value in (
        ("Host", "viewer.example"),
        ("Origin", "http://127.0.0.1:1"),
        ("Origin", "null"),
        ("Sec-Fetch-Site", "same-site"),
    ):
        assert client.get("overview", headers={name: value}).status_code == 403
    assert client.get("overview", headers={"Origin": origin}).status_code == 200
    assert urlsplit(link).hostname == "127.0.0.1"


def test_only_slides_under_the_given_folders_are_served(client, link):
    names = [row["id"] for row in client.get("slides").json()["rows"]]
    assert "pinkLabel" not in names
    assert "cannot be read" in client.get(f"slides/{key_of(client, 'z')}").json()["detail"]  # its name is not UTF-8
    for path in ("", "/picture.jpg", "/tissue.png", "/tiles/0/0/0.jpg"):
        assert "outside the folders" in client.get(f"slides/{key_of(client, 'link')}{path}").json()["detail"]
    assert client.get("slides/..%2F..%2Flabels.csv").status_code == 404
    assert client.get(link.partition("/?")[0] + "/%2e%2e/guard.py").status_code == 404
    box = {"x": 320, "y": 320, "width": 640, "height": 320, "k": 10}
    hits = client.post(f"slides/{key_of(client, 'pink')}/search", params=box).json()["hits"]
    assert [hit["id"] for hit in hits if hit["key"] is None] == ["0"]


def test_grades_and_exports_are_those_of_the_commands(client, lab, tmp_path):
    keys = [key_of(client, name) for name in ("broken", "link", "pink")]
    assert "no grade yet" in client.get(f"slides/{keys[2]}/scores").json()["detail"]
    grade(client, keys)
    assert [row["id"] for row in client.get("slides", params={"show": "failed"}).json()["rows"]] == ["broken", "link"]
    histograph.predict(lab / "model", lab / "new/pink.tiff", out=tmp_path)
    for route, file in {
        "predictions.csv": tmp_path / "predictions.csv",
        f"slides/{keys[2]}/tiles.geojson": tmp_path / "qupath/pink.geojson",
        f"slides/{keys[2]}/report.html": tmp_path / "slide-reports/pink.html",
        "training.html": lab / "model/report.html",
    }.items():
        assert client.get(route).content == file.read_bytes()
        assert b"<b>" not in file.read_bytes() or file.suffix != ".html"
    first = json.loads((tmp_path / "qupath/pink.geojson").read_text())["features"][0]
    assert first["geometry"]["coordinates"] == [[[320, 320], [640, 320], [640, 640], [320, 640], [320, 320]]]
    assert first["properties"]["classification"] == {"name": "benign", "color": [213, 94, 0]}
    assert client.get(f"slides/{keys[2]}/edges").json() == [[0], [1]]


def test_the_cohort_is_sorted_and_filtered_with_the_ungraded_last(client):
    grade(client, [key_of(client, name) for name in ("pink", "onerror", "3")])

    def ids(**parameters):
        return [row["id"][:4] for row in client.get("slides", params=parameters).json()["rows"]]

    assert ids(sort="grade", limit=4) == ["3", "<img", "pink", "1"]
    assert ids(sort="grade", descending=True, limit=4) == ["pink", "3", "<img", "1"]
    assert ids(grade="benign") == ids(name="PIN") == ids(show="graded", offset=2) == ["pink"]


def test_pages_answer_while_a_slide_is_being_graded(client, monkeypatch):
    started, release, grade_sample = threading.Event(), threading.Event(), grading_desk.grade_sample
    monkeypatch.setattr(
        grading_desk, "grade_sample", lambda *a: started.set() or (release.wait(60) and grade_sample(*a))
    )
    client.post("grading", json={})
    assert started.wait(60)
    assert client.get(f"slides/{key_of(client, 'pink')}/tiles/0/1/1.jpg").status_code == 200
    assert client.get("grading").json()["waiting"] > 5
    assert client.delete("grading").json()["waiting"] == 0
    release.set()


@pytest.mark.parametrize("changed", ["in/a.tiff", "out/features/a.h5"])
def test_grades_outlast_the_viewer_but_not_a_change_of_what_they_came_from(lab, tmp_path, changed):
    slide_file(tmp_path / "in/a.tiff")
    histograph.predict(lab / "model", tmp_path / "in", out=tmp_path / "out", heatmaps=False)
    for is_first in (True, False):
        with histograph.viewer_running(
            slides=tmp_path / "in", model=lab / "model", port=0, out=tmp_path / "out"
        ) as link:

            def state(link=link):
                return httpx.get(link.replace("/?", "/api/slides?"), trust_env=False).json()["rows"][0]["state"]

            assert until(lambda: state() == "graded") if is_first else state() == "graded"
            if not is_first:
                slide_file(tmp_path / changed, 1)
                assert state() == "ungraded"


def test_searches_give_the_commands_hits_and_refuse_what_is_too_large(client, lab):
    box = {"x": 330, "y": 300, "width": 600, "height": 300}
    found = client.post(f"slides/{key_of(client, '3')}/search", params=box | {"where": "site=B"}).json()
    (answer,) = histograph.search(
        lab / "archive", lab / "old/3.tiff", region=tuple(box.values()), where={"site": "B"}
    ).answers
    assert [(hit["id"], hit["distance"]) for hit in found["hits"]] == [(h.id, h.distance) for h in answer.hits]

    def upload(content, **parameters):
        return client.post("search", content=content, params=parameters, headers=AS_BYTES)

    image = (lab / "query.png").read_bytes()
    assert upload(image, mpp=0.5).json()["hits"][0]["label"] == "<b>tumour"
    assert upload(image).json()["detail"].endswith("Enter its pixel size.")
    assert "not a PNG" in upload(b"text").json()["detail"]
    assert upload(image[:2000], mpp=0.5).status_code == 422
    Image.new("1", (6000, 6000)).save(huge := io.BytesIO(), "PNG")
    assert upload(huge.getvalue()).status_code == upload(bytes(33 << 20)).status_code == 413
    assert upload(iter([image])).status_code == 411
    assert client.get("archive/filters").json() == {"label": ["<b>tumour", "benign"], "site": ["A", "B"]}


def test_an_upload_leaves_out_its_own_patient_as_the_command_does(tiny, tmp_path):
    names = ["TCGA-AA-0001-01", "TCGA-AA-0002-01", "SOB_M_DC-14-2523-40-001", "plain"]
    for seed, name in enumerate(names):
        image_file(tmp_path / f"old/{name}.png", seed, side=256)
    (tmp_path / "labels.csv").write_text(
        "id,label,patient_id\n" + "".join(f"{n},a,{'P7' if n == 'plain' else ''}\n" for n in names)
    )
    histograph.index_add(tmp_path / "archive", tmp_path / "old", labels=tmp_path / "labels.csv", encoder=tiny)
    image = image_file(tmp_path / "query.png", 9, side=256).read_bytes()
    with histograph.viewer_running(archive=tmp_path / "archive", port=0, out=tmp_path / "out") as link:

        def hits(**given):
            address = httpx.URL(link.replace("/?", "/api/search?")).copy_merge_params(given)
            found = httpx.post(address, content=image, headers=AS_BYTES, timeout=120, trust_env=False).json()
            return [(hit["id"], hit["distance"]) for hit in found["hits"]]

        for name, given, own in (
            ("TCGA-AA-0001-02.png", {}, names[0]),
            ("SOB_M_DC-14-2523-100-007.PNG", {}, names[2]),
            ("query.png", {"patient": "p7"}, "plain"),
        ):
            (tmp_path / name).write_bytes(image)
            (answer,) = histograph.search(tmp_path / "archive", tmp_path / name, **given).answers
            assert {hit.id for hit in answer.hits} == set(names) - {own}
            assert hits(name=name, **given) == [(hit.id, hit.distance) for hit in answer.hits]
        before = set(tmp_path.rglob("*"))
        for name in ("../../../escaped.png", str(tmp_path / "escaped.png"), "..", "a\0b.h5", "é" * 300):
            assert hits(name=name) == hits()
        assert len(hits()) == 4
        assert set(tmp_path.rglob("*")) == before


def test_an_attack_is_shown_beside_its_magnified_difference(client):
    key = key_of(client, "pink")
    assert "such as 2/255" in client.post("attacks", json={"key": key, "budget": "7"}).json()["detail"]
    run = client.post("attacks", json={"key": key, "attack": "noise", "budget": "1/255", "tiles": 1}).json()["id"]
    state = until(lambda: (found := client.get(f"attacks/{run}").json())["result"] and found)
    x, y, *_ = state["result"]["changed_place"]
    changed, untouched = (
        np.asarray(Image.open(io.BytesIO(client.get(f"attacks/{run}/difference/0/{place}.jpg").content)))
        for place in (f"{(x + 160) // 256}/{(y + 160) // 256}", "0/0")
    )
    assert (state["gain"], untouched.min(), untouched.max()) == (127, 128, 128)
    assert changed.std() > 30


def test_the_command_prints_its_link_and_stops_on_an_interrupt(lab):
    command = [sys.executable, "-m", "histograph", "serve", "--slides", lab / "new", "--port", "0"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as server:
        try:
            link = server.stderr.readline().split()[-1]
            assert httpx.get(link.replace("/?", "/api/overview?"), trust_env=False).json()["slides"] == 4
            assert httpx.get(link.replace("/?", "/api/grading?"), trust_env=False).status_code == 409
        finally:
            server.send_signal(signal.SIGINT)
        assert "stopped" in server.communicate()[0]
    assert server.returncode == 0


def test_an_int8_archive_answers_more_than_one_search(lab, tiny, tmp_path):
    histograph.index_add(tmp_path / "archive", [lab / "old/1.tiff", lab / "old/2.tiff"], encoder=tiny, precision="int8")
    with histograph.viewer_running(archive=tmp_path / "archive", port=0, out=tmp_path / "out") as link:
        address, image = link.replace("/?", "/api/search?mpp=0.5&"), (lab / "query.png").read_bytes()
        for _ in range(2):
            assert httpx.post(address, content=image, headers=AS_BYTES, timeout=120, trust_env=False).json()["hits"]


def test_stopping_the_viewer_interrupts_its_work():
    worker, errors, started = Worker(), [], threading.Event()
    worker.submit("endless", lambda: until(lambda: started.set() or still_working()), errors.append)
    assert started.wait(60)
    worker.interrupt(), worker.wait()
    assert errors == ["The viewer was stopped."]
