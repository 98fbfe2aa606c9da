import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from making import unavailable
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
ZOOM_TILE = ".leaflet-tile-loaded:not(.overlay)"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        unavailable("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser, link):
    """It fails the test on a script's error, a dialog, or a request that leaves the viewer."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    page, faults, origin = context.new_page(), [], link.partition("/?")[0]
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("dialog", faults.append)
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on(
        "request",
        lambda request: request.url.removeprefix("blob:").startswith((origin, "data:")) or faults.append(request),
    )
    page.goto(link)
    yield page
    context.close()
    assert not faults


@pytest.fixture
def neighbour():
    """Another local server: its address, and all that it is sent."""
    received = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(f"{self.path}\n{self.headers}")
            self.send_response(200), self.send_header("Content-Type", "text/html"), self.end_headers()
            self.wfile.write(b"<h1>Neighbour</h1>")

    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/", received
        server.shutdown()


def expect_picture(image):
    expect(image).not_to_have_js_property("naturalWidth", 0)


def is_painted(page):
    script = """() => [...document.querySelectorAll("canvas.overlay")]
        .some((canvas) => canvas.getContext("2d").getImageData(0, 0, 256, 256).data.some(Boolean))"""
    for _ in range(100):
        if page.evaluate(script):
            return True
        page.wait_for_timeout(100)
    return False


def test_grading_a_cohort_and_reading_a_slide(page):
    expect(page.get_by_role("row").filter(has_text="broken")).to_contain_text("cannot be read as a slide")
    assert "token" not in page.url
    page.keyboard.press("/")
    page.keyboard.type("onerror")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("button", name="Grade", exact=True).last.click()
    expect(page.locator("tbody .chip").first).to_have_text("<b>tumour")

    page.get_by_role("link", name="onerror").press("Enter")
    expect(page.locator("h1")).to_contain_text("<img src=x")
    expect(page.locator("aside")).to_contain_text("The tiles vote <b>tumour")
    expect(page.locator(".scale")).to_have_text(re.compile(r"\d+ µm"))
    expect(page.locator(ZOOM_TILE).first).to_be_visible()
    expect_picture(page.get_by_alt_text("Overview"))
    for overlay, legend in (
        ("tissue", "tissue"),
        ("class-1", "Evidence for benign"),
        ("tamper", "tampered"),
        ("graph", "edges"),
    ):
        page.get_by_label("Overlay").select_option(overlay)
        expect(page.locator(".legend")).to_contain_text(legend)
        assert is_painted(page), overlay

    page.get_by_role("button", name="Go to tile 1").click()
    expect(page).to_have_url(re.compile(r"x=(480|800)&y=480"))
    before = page.url
    page.reload()
    expect(page.get_by_label("Overlay")).to_have_value("graph")
    assert page.url == before
    page.locator(".map").press("ArrowRight")
    expect(page).not_to_have_url(before)
    with page.expect_download() as download:
        page.get_by_role("button", name="QuPath GeoJSON").click()
    assert download.value.suggested_filename.endswith("é.geojson")


def test_searching_by_a_box_and_by_an_image(page, lab):
    page.get_by_role("link", name="pink").click()
    expect(page.get_by_role("button", name="Grade this slide")).to_be_visible()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("b")
    page.mouse.move(260, 370), page.mouse.down(), page.mouse.move(660, 530), page.mouse.up()
    expect(page.locator(".hits li").first).to_contain_text("1. benign")
    page.get_by_label("label").select_option("<b>tumour")
    expect(page.locator(".hits li").first).to_contain_text("1. <b>tumour")
    expect_picture(page.locator(".hits img").first)
    page.locator(".hits a").first.click()
    expect(page.locator("h1")).to_have_text(re.compile("[13579]"))
    expect(page).to_have_url(re.compile(r"box=320%2C320%2C640%2C320.*"))
    expect(page).to_have_url(re.compile(r"x=640&y=480"))

    page.get_by_role("link", name="Search", exact=True).click()
    page.locator("input[type=file]").set_input_files(lab / "query.png")
    expect(page.get_by_role("alert")).to_contain_text("Enter its pixel size")
    page.get_by_label("Pixel size").fill("0.5")
    page.keyboard.press("Tab")
    expect(page.locator(".hits li").first).to_contain_text("1. <b>tumour")
    expect(page.locator("canvas.scatter")).to_be_visible()
    with page.expect_request(re.compile(r"api/search\?name=query\.png&patient=P7&")):
        page.get_by_label("Patient").fill(" P7 ")
        page.keyboard.press("Tab")


def test_the_token_reaches_no_other_port_address_or_download(browser, link, neighbour):
    (other, received), token, requests = neighbour, link.partition("token=")[2], []
    with browser.new_context() as context:
        context.on("request", lambda request: requests.append(request))
        (page := context.new_page()).goto(link)
        expect_picture(page.get_by_role("row").filter(has_text="onerror").locator("img"))
        with page.expect_download() as download:
            page.get_by_text("Training report").click()
        page.get_by_role("link", name="pink").click()
        expect(page.locator(ZOOM_TILE).first).to_be_visible()
        seen = [page.url, page.content(), download.value.url, download.value.path().read_text()]
        seen += [f"{request.url} {request.headers.get('referer')}" for request in requests[1:]]

        page.evaluate("(address) => location.assign(address)", other)
        expect(page.locator("h1")).to_have_text("Neighbour")
        seen.append(page.evaluate("JSON.stringify([localStorage, sessionStorage, document.referrer, name])"))
        assert received
        assert [text for text in received + seen if token in text] == []
        assert not context.cookies()


def test_a_copied_address_opens_only_where_the_link_was_opened(browser, page, link):
    stale = link.partition("token=")[0] + "token=stale"
    page.get_by_role("link", name="pink").click()
    expect(page).to_have_url(re.compile("zoom="))
    tab = page.context.new_page()
    tab.goto(stale)  # it must not replace the good token
    expect(tab.locator("h1")).to_have_text("Cohort")
    tab.goto("about:blank"), tab.goto(page.url)
    expect(tab.locator("h1")).to_have_text("pink")
    expect(tab.locator(ZOOM_TILE).first).to_be_visible()
    with browser.new_context() as context:
        stranger = context.new_page()
        for address in (page.url, stale):
            stranger.goto(address)
            expect(stranger.get_by_role("alert")).to_contain_text("Open the link that `histograph serve` printed")


def test_tiles_that_have_not_come_are_given_up_on_a_zoom(page):
    held = []
    page.route("**/tiles/*/*/*.jpg", lambda route: held.append(route))
    with page.expect_request("**/tiles/*/*/*.jpg"):
        page.get_by_role("link", name="pink").click()
    with page.expect_event("requestfailed", lambda request: "/tiles/" in request.url):
        page.get_by_role("button", name="Zoom out").click()
    expect(page.locator(".inset[role=alert]")).to_be_empty()


def test_attacking_a_slide(page):
    page.get_by_role("link", name="Attack").click()
    page.get_by_label("Slide").select_option(label="pink")
    page.get_by_label("Budget").fill("much")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not a number")
    page.get_by_label("Budget").fill("1")
    page.keyboard.press("Enter")
    expect(page.locator(".grade")).to_have_text("The grade moved from benign to <b>tumour")
    for view in page.locator(".triptych .map").all():
        expect(view.locator(ZOOM_TILE).first).to_be_visible()
    assert page.locator(".triptych .map").count() == 3
