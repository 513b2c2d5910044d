"""The examiner's page, in Chromium."""

import base64
import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright
from pypdfium2 import PdfDocument

from hfr_core.config.schema import FaceSettings, PortraitSettings
from hfr_core.gallery.security.keys import add_key
from hfr_core.imaging.alignment import Landmarks
from hfr_core.imaging.faces import extract_face
from hfr_core.imaging.sources import ImageSource
from tests.support.galleries import list_candidate_ids, read_audit_log
from tests.support.http import start_http_server
from tests.support.images import encode_image, replace_with_blank
from tests.support.processes import wait_until

pytestmark = pytest.mark.parametrize("workspace", ["sqlite"], indirect=True)
MARKUP = "<img src=x onerror=alert(1)>/../=1"
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
EXPECT_TIMEOUT_MILLISECONDS = 60_000  # the first search may have to compile the index kernels


@pytest.fixture(scope="module")
def browser(program):
    expect.set_options(timeout=EXPECT_TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=CHROMIUM_FLAGS)


@pytest.fixture
def page(yunet, browser, gallery):
    """A signed-in page. The test fails on a request to another host, a script error, a CSP violation or a dialog."""
    page, violations = browser.new_page(viewport={"width": 1280, "height": 900}), []
    with start_http_server(gallery) as address:
        page.on("request", lambda request: request.url.startswith((address, "data:")) or violations.append(request.url))
        page.on("pageerror", lambda error: violations.append(error))
        page.on(
            "console", lambda message: "Content Security Policy" in message.text and violations.append(message.text)
        )
        page.on("dialog", lambda dialog: violations.append(dialog))
        page.on("filechooser", lambda chooser: None)  # registered early: Playwright starts to intercept after a delay
        page.goto(address)
        valid_key = add_key(gallery.database, "desk", "examiner")
        for key, expected_text in (("wrong", "This key is not valid"), (valid_key, "as desk")):
            expect(page.get_by_label("Key", exact=True)).to_be_focused()
            page.keyboard.press("Control+a")
            page.keyboard.type(f"{key}\n")
            expect(page.get_by_text(expected_text)).to_be_visible()
        yield page
        page.close()
    assert violations == []


def focus_with_tab(page, target):
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"40 presses of Tab did not focus {target}")


def read_canvas_pixels(canvas):
    content = base64.b64decode(canvas.evaluate("canvas => canvas.toDataURL()").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), float)


def drop_file(page, name, content):
    script = """([name, bytes]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        document.querySelector("#drop-zone").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    page.evaluate(script, [name, list(content)])


def test_search_comparison_and_report_work_by_keyboard(page, gallery, fold):
    sketch = fold.test[2]
    gallery.enroll(MARKUP, fold.test[0].image, {"unit": MARKUP})
    gallery.enroll(fold.test[5].subject, fold.test[5].image, {"unit": "north"})
    page.reload()
    expect(page.locator("#file-input")).to_be_focused()
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files(sketch.image.path)
    expect(page.locator(".crop")).to_be_visible()
    initial_crop = read_canvas_pixels(page.locator(".crop"))
    focus_with_tab(page, page.get_by_label("Mouth"))
    page.keyboard.press("ArrowDown")
    assert np.abs(read_canvas_pixels(page.locator(".crop")) - initial_crop).mean() > 0.5
    focus_with_tab(page, page.get_by_label("Case"))
    page.keyboard.type("<b>2041</b>")
    for target, key in [(page.get_by_text("Filters"), "Enter"), (page.get_by_label(MARKUP), "Space")]:
        focus_with_tab(page, target)
        page.keyboard.press(key)
    focus_with_tab(page, page.get_by_role("button", name="Search"))
    page.keyboard.press("Enter")

    expect(page.locator("#summary")).to_have_text(f"12 of 13 subjects. The filters (unit={MARKUP}) excluded 1.")
    expect(page.locator("#exclusions")).to_have_text("Excluded by unit: “north” (1).")
    (entry,) = read_audit_log(gallery, "search")
    searched_image = ImageSource(sketch.image.path, Landmarks(*entry.details["landmarks"][0]))
    expected_ids = list_candidate_ids(gallery.search(searched_image, filters=[f"unit={MARKUP}"]))
    expect(page.locator(".subject")).to_have_text(
        [f"{rank}. {subject}" for rank, subject in enumerate(expected_ids, 1)]
    )
    assert (entry.who, entry.case, MARKUP in expected_ids) == ("key:desk", "<b>2041</b>", True)
    portrait = extract_face(searched_image, FaceSettings(), PortraitSettings()).portrait
    assert np.abs(read_canvas_pixels(page.locator(".crop")) - portrait).mean() < 3
    assert "%" not in page.locator("#results").inner_text()

    focus_with_tab(page, page.locator("#candidates button").first)
    page.keyboard.press("Enter")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#comparison-title")).to_have_text(f"2. {expected_ids[1]}")
    probe_canvas, photo_canvas = page.locator("#probe-canvas"), page.locator("#photo-canvas")
    wait_until(lambda: read_canvas_pixels(photo_canvas).std() > 10, 20)
    probe, photo = read_canvas_pixels(probe_canvas), read_canvas_pixels(photo_canvas)
    focus_with_tab(page, page.get_by_label("View"))
    page.keyboard.press("End")
    expect(probe_canvas).to_be_hidden()
    assert np.abs(read_canvas_pixels(photo_canvas) - (probe + photo) / 2)[160:480, 160:480].max() <= 2
    page.keyboard.press("Escape")
    expect(page.locator("#candidates button").nth(1)).to_be_focused()

    page_texts = [pdf_page.get_textpage().get_text_range() for pdf_page in PdfDocument(page.pdf(format="A6"))]
    assert [entry.case in text and "are leads" in text for text in page_texts] == [True] * max(len(page_texts), 2)
    page.evaluate("() => addEventListener('beforeprint', () => (document.title = 'printed'))")
    page.get_by_role("button", name="Print report").press("Enter")
    expect(page).to_have_title("printed")
    assert all(read_canvas_pixels(canvas).std() > 10 for canvas in page.locator("#candidates canvas").all())
    page.emulate_media(media="print")
    printed_text = page.locator("body").inner_text()
    for expected_text in (
        "<b>2041</b>",
        "desk",
        entry.release,
        entry.details["probes"][0],
        "not identifications",
        "synthetic faces",
        "Excluded by unit: “north” (1).",
    ):
        assert expected_text in printed_text
    assert "Drop images" not in printed_text


def test_date_and_substring_controls_filter_search(page, gallery, fold):
    rows = [("07.03.1984", "scar on left cheek"), ("01.02.1955", "scar"), ("05.06.1986", "tattoo")]
    for photo, (born, marks) in zip(fold.test[::5], rows, strict=False):
        gallery.enroll(photo.subject, photo.image, {"born": born, "marks": marks})
    page.reload()
    page.get_by_text("Filters").click()
    expect(page.get_by_role("group", name="born")).to_contain_text("ambiguous")
    page.get_by_role("group", name="born").get_by_label("from").fill("1980-01-01")
    page.get_by_label("contains").fill("scar")
    drop_file(page, "sketch.png", fold.test[2].image.read_bytes())
    expect(page.locator(".crop")).to_be_visible()
    page.get_by_role("button", name="Search").click()
    expect(page.locator("#summary")).to_contain_text("(born=1980-01-01.., marks~scar) excluded 2.")
    expect(page.locator("#exclusions")).to_have_text("Excluded by marks: “tattoo” (1).")


def test_rotated_tiff_is_upright_and_landmarks_are_draggable(page, gallery, fold):
    sketch = fold.test[2]
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    drop_file(page, "scan.tif", encode_image(Image.open(sketch.image.path).rotate(90, expand=True), "TIFF", exif=tags))
    expect(page.locator(".crop")).to_be_visible()
    box, (width, height) = page.locator(".landmark-editor canvas").bounding_box(), Image.open(sketch.image.path).size
    side = max(width, height)
    for marker, (x, y) in zip(page.locator(".marker").all(), np.reshape(sketch.image.landmarks, (3, 2)), strict=True):
        marker.hover()
        page.mouse.down()
        position = (np.array([x, y]) + (side - np.array([width, height])) / 2) * box["width"] / side
        page.mouse.move(box["x"] + position[0], box["y"] + position[1])
        page.mouse.up()
    page.get_by_role("button", name="Search").click()
    expect(page.locator(".subject")).to_have_count(12)
    np.testing.assert_allclose(
        read_audit_log(gallery, "search")[0].details["landmarks"], [sketch.image.landmarks], atol=1
    )

    # Unusable files are reported, and a probe without landmarks blocks the search.
    drop_file(page, "notes.txt", b"no image")
    expect(page.get_by_role("alert")).to_contain_text("notes.txt: not a JPEG")
    drop_file(page, "blank.png", replace_with_blank(sketch).image.read_bytes())
    expect(page.get_by_text("No marks were set: no face was found.")).to_be_visible()
    page.get_by_role("button", name="Search").click()
    expect(page.get_by_role("alert")).to_contain_text("blank.png: no face was found")
    expect(page.locator(".subject")).to_have_count(0)
