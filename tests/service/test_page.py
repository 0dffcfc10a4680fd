"""End-to-end tests of the web page, in Chromium against a running service."""

import io
import json
import re
import time

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

import typicality
from browser import create_page, launch_browser
from client_proxies import PREFIX, PrefixHandler, run_proxy
from processes import Service
from typicality_service.inputs.tables.kinds import MAX_CATEGORY_LEVELS
from typicality_service.store.store import open_object_store
from typicality_service.store.tokens import TokenStore

# A label that runs a script if the page parses it as HTML.
HTML_LABEL = "<img src=x onerror=window.ran=1>"
DROP_FILE_SCRIPT = """([name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def page(browser, service):
    """The service's page. Fails the test on an uncaught JavaScript error or a request to another origin."""
    with create_page(browser) as page:
        requested_urls = []
        errors = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(service.url)
        yield page
        assert not errors
        assert all(url.startswith((service.url, "data:", "blob:")) for url in requested_urls)


def capture_canvas(page, mode):
    """Return a screenshot of the scatter plot as an integer array, in the Pillow image `mode`."""
    screenshot = Image.open(io.BytesIO(page.locator("#canvas").screenshot()))
    return np.asarray(screenshot.convert(mode), int)


def count_high_pixels(page):
    """Count the scatter plot's pixels that have H's color, orange."""
    page.mouse.move(0, 0)
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    pixels = capture_canvas(page, "RGB")
    red_minus_blue = pixels[..., 0] - pixels[..., 2]
    return (red_minus_blue > 120).sum()


def hover_over_point(page):
    """Move the mouse to the topmost point, and wait for its tooltip."""
    box = page.locator("#canvas").bounding_box()
    ys, xs = np.nonzero(capture_canvas(page, "L") < 235)
    page.mouse.move(box["x"] + int(xs[0]), box["y"] + int(ys[0]) + 2, steps=3)
    expect(page.locator("#tip")).to_be_visible()


def download_file(page, selector):
    with page.expect_download() as download:
        page.click(selector)
    return download.value.path()


def open_index(page, service, index):
    page.goto(f"{service.url}/#{index.id}")
    expect(page.locator("#title")).to_contain_text(index.id[:8])


def build_dropped_file(page, file_name, text):
    page.evaluate(DROP_FILE_SCRIPT, [file_name, text])
    page.click("text=Build index")
    expect(page.locator("#title")).to_have_text(file_name)


def get_listed_rows(page):
    return page.eval_on_selector_all("#rows li", "items => items.map((item) => Number(item.dataset.row))")


def get_center(page, selector):
    box = page.locator(selector).bounding_box()
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


def make_table(seed, row_count=60):
    """Return a table of two well-separated classes."""
    classes = np.arange(row_count) % 2
    values = np.random.default_rng(seed).normal(size=(row_count, 3)) + 9 * classes[:, None]
    return pd.DataFrame(values, columns=["a", "b", "c"]).assign(kind=np.array(["café", "thé"])[classes])


def test_page_reviews_dropped_file_and_downloads_suspect_rows(page, service, tmp_path):
    rng = np.random.default_rng(1)
    topics = np.array(["red", "sky", "oak", "gem", "fox"])
    vocabularies = [[f"{topic}{word}" for word in rng.integers(10**5, size=48)] for topic in topics]
    notes = [" ".join(rng.choice(vocabularies[row % 5], 16, replace=False)) for row in range(240)]
    notes[20] = notes[25]
    notes[125] += f" {HTML_LABEL}"
    classes = np.arange(240) % 5
    flipped_rows = np.arange(10, 240, 17)
    classes[flipped_rows] += 1 + np.arange(len(flipped_rows)) % 4
    table = pd.DataFrame(
        {"key": [f"=k{row}" for row in range(240)], "note": notes, "kind": topics[classes % 5]}
    )
    page.click("text=More options")
    for name, value in {"labels": "kind", "ids": "key", "encoder": "tfidf"}.items():
        page.fill(f"#build [name={name}]", value)
    build_dropped_file(page, "reviews.csv", table.to_csv(index=False))

    expect(page.locator("#list-title")).to_have_text("Wrong labels")
    with service.client() as client:
        index = client.index(page.url.partition("#")[2])
        report = client.audit_index(index)
    suspects = pd.read_csv(download_file(page, "#download"))
    assert suspects["row"].tolist() == get_listed_rows(page) == report.label_errors.tolist()
    assert suspects["id"].tolist() == [f"'=k{row}" for row in suspects["row"]]
    assert np.array_equal(np.load(download_file(page, "#keep")), report.rows_to_keep)
    row = suspects["row"][0]
    assert row in flipped_rows
    expect(page.locator("#rows .text").first).to_have_text(notes[row])
    expect(page.locator("#rows bdi").nth(1)).to_have_text(topics[row % 5])  # the suggested label

    # The marker of a listed row is on its point, and a click on that point lists its neighbours.
    page.hover(f"[data-row='{row}']")
    page.mouse.click(*get_center(page, "#marker"))
    expect(page.locator("#list-title")).to_contain_text("and its neighbours")
    clicked_row, *neighbours = get_listed_rows(page)
    assert neighbours == index.neighbours[clicked_row].tolist()
    # Points can overlap, and a pixel is about 0.002 of the map.
    assert np.linalg.norm(index.embedding[clicked_row] - index.embedding[row]) < 0.01 * np.ptp(
        index.embedding
    )
    page.click("#back")
    expect(page.locator("#list-title")).to_have_text("Wrong labels")

    page.click("#findings [name=duplicates]")
    expect(page.locator("#list-title")).to_have_text("Duplicates")
    assert {20, 25} <= {*get_listed_rows(page)}
    page.click("[data-row='20'] button")
    expect(page.locator("#list-title")).to_have_text("Row 20 and its neighbours")
    assert get_listed_rows(page)[:2] == [20, 25]

    page.fill("[name=search]", "E")  # in "red" and "gem"
    matches = [row for row, note in enumerate(notes) if "e" in note]
    page.press("[name=search]", "Enter")
    expect(page.locator("#range")).to_have_text("1 to 50 of 96")
    page.click("#next")
    expect(page.locator("#range")).to_have_text("51 to 96 of 96")
    assert get_listed_rows(page) == matches[50:]
    expect(page.locator("#rows .text").first).to_have_text(notes[125])
    assert page.evaluate("window.ran") is None
    page.select_option("#format", "parquet")
    assert pd.read_parquet(download_file(page, "#download"))["text"].tolist() == [
        notes[row] for row in matches
    ]

    table.iloc[[7, 8]].to_csv(tmp_path / "test.csv", index=False)
    page.set_input_files("#test-file", tmp_path / "test.csv")
    expect(page.locator("#list-title")).to_have_text("Leakage")
    assert pd.read_parquet(download_file(page, "#download"))["id"].tolist() == ["=k7", "=k8"]


def test_narrow_page_shows_whole_map_with_thumbnails_and_lasso(page, service, digits):
    with service.client() as client:
        index = client.build(digits[0][:200].reshape(-1, 8, 8))
    page.set_viewport_size({"width": 760, "height": 1500})  # the map is taller than it is wide
    open_index(page, service, index)
    expect(page.locator("#list")).to_be_visible()
    expect(page.locator("#map")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 760
    page.click("#show-all")
    hover_over_point(page)
    expect(page.locator("#tip img")).to_have_js_property("naturalWidth", 8)

    # A rectangle around the right half of the map contains every row with a positive x.
    box = page.locator("#map").bounding_box()
    left, right = box["x"] + box["width"] / 2, box["x"] + box["width"] - 2
    top, bottom = box["y"] + 2, box["y"] + box["height"] - 2
    page.click("#lasso")
    page.mouse.move(left, top + 30)
    page.mouse.down()
    for corner in [(left, top + 15), (left, top), (right, top), (right, bottom), (left, bottom)]:
        page.mouse.move(*corner)
        page.wait_for_timeout(50)  # the lasso drops a vertex that follows another within 10 ms
    page.mouse.up()
    expect(page.locator("#list-title")).to_have_text("Lasso")
    expect(page.locator("#rows img").first).to_have_js_property("naturalWidth", 8)
    rows = {*pd.read_csv(download_file(page, "#download"))["row"]}
    x = index.embedding[:, 0] / np.abs(index.embedding).max()
    assert {*np.flatnonzero(x > 0.01)} <= rows <= {*np.flatnonzero(x > -0.01)}


def test_page_builds_parquet_json_lines_and_npy_and_deletes_an_index(page, service, tmp_path):
    make_table(0).to_parquet(tmp_path / "table.parquet")
    make_table(1).to_json(tmp_path / "table.jsonl", orient="records", lines=True)
    np.save(tmp_path / "array.npy", make_table(2)[["a", "b", "c"]])
    np.save(tmp_path / "labels.npy", make_table(2)["kind"].to_numpy(str))
    for file_name in ("table.parquet", "table.jsonl", "array.npy"):
        page.set_input_files("[name=file]", tmp_path / file_name)
        page.fill("[name=labels]", "" if file_name == "array.npy" else "kind")
        if file_name == "array.npy":
            page.set_input_files("[name=label_file]", tmp_path / "labels.npy")
        page.click("text=Build index")
        expect(page.locator("#title")).to_have_text(file_name)
        expect(page.locator("#legend div")).to_have_text(["café", "thé"])
    entry = page.locator("#indexes [aria-current=true]")
    expect(entry).to_contain_text(re.compile(r"array\.npy60 rows\d+ \w+ \d{4}"))

    index_path = f"/v1/indexes/{page.url.partition('#')[2]}"
    page.once("dialog", lambda dialog: dialog.dismiss())
    entry.locator("button").click()
    assert service.http.get(index_path).status_code == 200
    page.once("dialog", lambda dialog: dialog.accept())
    entry.locator("button").click()
    expect(page.locator("#welcome")).to_be_visible()
    expect(page.locator("#indexes")).not_to_contain_text("array.npy")
    assert service.http.get(index_path).status_code == 404


def test_build_survives_reload_and_network_outage(page):
    def report_running(route):
        route.fulfill(json={"state": "running", "stage": "embed", "progress": 0.5})

    # The job seems to run for as long as this route exists, however fast the machine is.
    page.route("**/v1/jobs/*", report_running)
    page.evaluate(DROP_FILE_SCRIPT, ["outage.csv", make_table(3).to_csv(index=False)])
    page.click("text=Build index")
    expect(page.locator("#stage")).to_have_text("outage.csv: embed")
    page.reload()
    expect(page.locator("#stage")).to_have_text("outage.csv: embed")
    page.route("**/cancel", lambda route: route.fulfill(json={}))
    with page.expect_request(f"**/v1/jobs/{json.loads(page.evaluate('localStorage.job'))['id']}/cancel"):
        page.click("#cancel")

    page.context.set_offline(True)
    page.unroute_all(behavior="wait")
    expect(page.locator("#reconnecting")).to_be_visible()
    time.sleep(1.5)
    page.context.set_offline(False)
    expect(page.locator("#title")).to_have_text("outage.csv")
    expect(page.locator("#error")).to_be_hidden()
    expect(page.locator("#reconnecting")).to_be_hidden()


def test_page_under_a_prefix_resumes_an_upload_in_parts(browser, service):
    def shrink_parts(route):
        response = route.fetch()
        route.fulfill(response=response, body=response.text().replace("2 ** 25", "2 ** 16"))

    table = pd.DataFrame(np.random.default_rng(9).normal(size=(60, 150))).add_prefix("x")
    with run_proxy(PrefixHandler, service.url) as proxy, create_page(browser) as page:
        responses = []
        page.on("response", lambda response: responses.append(response))
        page.route("**/uploads.js", shrink_parts)
        page.route("**/parts/1", lambda route: route.fulfill(status=500, json={"detail": "failed"}), times=1)
        page.goto(f"{proxy.url}{PREFIX}/")
        page.evaluate(DROP_FILE_SCRIPT, ["parts.csv", table.to_csv(index=False)])
        page.click("text=Build index")
        expect(page.locator("#error")).to_contain_text(re.compile("failed", re.IGNORECASE))
        page.reload()
        build_dropped_file(page, "parts.csv", table.to_csv(index=False))
        urls = [response.url for response in responses if response.url.startswith("http")]
    assert all(url.startswith(f"{proxy.url}{PREFIX}/") for url in urls)
    assert [url[-1] for url in urls if "/parts/" in url] == ["0", "1", "1", "2"]


def test_messages_name_fields_on_screen_and_next_file_clears_encoding(page):
    page.set_viewport_size({"width": 760, "height": 400})
    page.click("text=More options")
    page.fill("[name=encoding]", "latin-1")
    page.fill("[name=labels]", "kind")
    page.evaluate(DROP_FILE_SCRIPT, ["first.csv", "1,2\n"])
    expect(page.locator("#option-count")).to_have_text("(1 set)")
    table = make_table(4, MAX_CATEGORY_LEVELS + 1)
    table["serial"] = [f"s{row}" for row in table.index]
    build_dropped_file(page, "second.csv", table.to_csv(index=False))
    expect(page.locator("#legend div")).to_have_text(["café", "thé"])
    expect(page.locator("#warnings")).to_contain_text("“Id column”, “Text columns” or “Excluded columns”")
    expect(page.locator("#warnings")).to_be_in_viewport(ratio=1)

    page.fill("[name=labels]", "")
    page.select_option("[name=task]", "regression")
    page.click("text=Build index")
    expect(page.locator("#error-text")).to_have_text(
        '“Task” set to "regression" needs labels; set “Label column”'
    )
    expect(page.locator("#error")).to_be_in_viewport(ratio=1)

    translations = {
        "no column 'skip=2'; pass skip=3 or exclude=": "no column 'skip=2'; set “Lines to skip” to 3 or "
        "“Excluded columns”",
        "the file's name is taken; pass overwrite": "the file's name is taken; select “Reassign the name”",
        "decimal must be a point, not size=3": "“Decimal mark” must be a point, not size=3",
    }
    script = "async (messages) => messages.map((await import('./page/messages.js')).translateMessage)"
    assert page.evaluate(script, [*translations]) == [*translations.values()]


def test_slow_response_does_not_replace_index_selected_later(page, service, digits):
    with service.client() as client:
        slow_index, fast_index = (
            client.build(digits[0][:count], gamma=0.5, embedding="none") for count in (41, 43)
        )
    page.reload()
    pending_routes = []
    page.route(f"**/v1/indexes/{slow_index.id}", lambda route: pending_routes.append(route))
    with page.expect_request(f"**/v1/indexes/{slow_index.id}"):
        page.click(f"[href='#{slow_index.id}']")
    page.click(f"[href='#{fast_index.id}']")
    expect(page.locator("#list")).to_be_visible()
    pending_routes[0].fulfill(json=service.http.get(f"/v1/indexes/{slow_index.id}").json())
    page.wait_for_timeout(300)
    assert fast_index.id in page.locator("#code").text_content()
    assert page.locator("#title").text_content() == fast_index.id[:12]


def test_page_builds_dropped_file_and_generates_sampler_code(page, service):
    rng = np.random.default_rng(0)
    words = [["<b>red</b>", "rose", "ruby", "rust"], ["<b>sky</b>", "sea", "steel", "slate"]]
    rows = [
        f"k{row},{' '.join(rng.choice(words[row % 2], 9))},{rng.normal():.2f},{HTML_LABEL}{row % 2}"
        for row in range(120)
    ]
    page.evaluate(DROP_FILE_SCRIPT, ["notes.csv", "\n".join(["key,note,size,kind", *rows])])
    page.fill("[name=labels]", "absent")
    page.click("text=Build index")
    expect(page.locator("#error")).to_contain_text("no column 'absent'")

    page.click("text=More options")
    for name, value in {"labels": "kind", "name": "notes", "ids": "key", "encoder": "tfidf"}.items():
        page.fill(f"#build [name={name}]", value)
    page.click("text=Build index")
    expect(page.locator("#job")).to_be_visible()
    expect(page.locator("#map")).to_have_attribute("data-drawn", "120")

    expect(page.locator("#legend")).to_contain_text(HTML_LABEL)
    expect(page.locator("#list")).to_be_visible()
    page.click("#show-all")
    hover_over_point(page)
    row = int(page.locator("#tip div").first.inner_text().split()[1])
    expect(page.locator("#tip div")).to_have_text(
        [f"row {row}", f"id k{row}", f"label {HTML_LABEL}{row % 2}", rows[row].split(",")[1]]
    )
    assert page.evaluate("window.ran") is None

    page.fill("#gamma", "0.8")
    pixel_count_at_high_gamma = count_high_pixels(page)
    page.fill("#gamma", "0.2")
    expect(page.locator("#split")).to_contain_text("24 rows in H")
    assert 0 < count_high_pixels(page) < pixel_count_at_high_gamma / 2

    exported = pd.read_csv(download_file(page, "#export"))
    assert (len(exported), exported["high"].sum()) == (120, 24)

    page.click("text=Summary and sampler code")
    page.click("#copy")
    namespace = {}
    exec(page.evaluate("navigator.clipboard.readText()"), namespace)
    namespace["client"].close()
    assert isinstance(namespace["sampler"], typicality.Sampler)
    assert namespace["index"].ids[3] == "k3"


def test_color_mode_does_not_restore_legend_of_previous_index(page, service, digits):
    pixels = digits[0][:200].reshape(-1, 8, 8)
    with service.client() as client:
        with_embedding = client.build(pixels)
        without_embedding = client.build(pixels, embedding="none")
    page.goto(f"{service.url}/#{with_embedding.id}")
    expect(page.locator("#map")).to_have_attribute("data-drawn", "200")
    expect(page.locator("#legend div")).to_have_text(["densest", "least dense"])

    page.goto(f"{service.url}/#{without_embedding.id}")
    message = "This index was built without an embedding."
    expect(page.locator("#legend")).to_have_text(message)
    page.select_option("#colour", "split")
    assert page.locator("#legend").inner_text() == message


def test_legend_shows_every_class_numeric_values_and_unlabelled_rows(page, service, digits):
    for labels, expected in [
        ([*range(29), None] * 3, [str(label) for label in range(29)]),
        ([0.5, 20.25, 3000.5, None, None] * 18, ["0.5", "20.25", "3000.5"]),
        (["b", None, "a"] * 30, ["a", "b"]),
        ([["a"], None, ["a", "b"]] * 30, ["1 label", "2 labels"]),
    ]:
        with service.client() as client:
            index = client.build(digits[0][:90], labels)
        open_index(page, service, index)
        expect(page.locator("#legend div")).to_have_text([*expected, "unlabelled"])
        colors = page.eval_on_selector_all("#legend i", "items => items.map((item) => item.style.background)")
        assert len({*colors}) == len(expected) + 1


def test_split_size_matches_index_when_gamma_times_row_count_is_a_tie(page, service, digits):
    for row_count in (41, 43):  # 20.5 rounds down to even, and 21.5 rounds up
        with service.client() as client:
            index = client.build(digits[0][:row_count], gamma=0.5, embedding="none")
        page.goto(f"{service.url}/#{index.id}")
        expect(page.locator("#split")).to_have_text(f"0.5: {len(index.high)} rows in H")


def test_page_asks_for_token_until_it_receives_a_valid_one_and_signs_out(browser, tmp_path):
    token = TokenStore(open_object_store(tmp_path)).create("reader", "project", write=False)
    with Service(tmp_path) as service, create_page(browser) as page:
        page.goto(service.url)
        page.fill("[name=token]", "invalid")
        with page.expect_response("**/v1/indexes") as response:
            page.click("text=Sign in")
        assert response.value.status == 401
        expect(page.locator("#error")).to_contain_text("This token is not valid")

        page.fill("[name=token]", token)
        page.click("text=Sign in")
        expect(page.locator("#sign-in")).to_be_hidden()
        expect(page.locator("#error")).to_be_hidden()

        page.click("text=Sign out")
        expect(page.locator("#error")).to_contain_text("Sign in with a token")
        assert page.evaluate("sessionStorage.length") == 0
