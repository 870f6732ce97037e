import pytest

from tests.report.browser import Browser
from tests.report.logs import Log, big_job, failure, run_report, training
from tests.report.test_reading import VERSION_1

BOX = "e.getBoundingClientRect().toJSON()"
FITS = "document.documentElement.scrollWidth <= innerWidth"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(folder, width=1280):
        page = tmp_path / f"report-{width}.html"
        run_report(folder, "--html", page)
        browser.open(page, width)
        assert browser.requests == [page.as_uri()]
        assert browser.evaluate(FITS)

    return show


@pytest.mark.parametrize("width", [1280, 400])
def test_two_nodes(browser, show, width):
    show(VERSION_1, width)
    assert browser.each(".row.node .name") == ["ash", "birch"]
    assert browser.each("h1 .state") == ["failed"]
    assert len(browser.each(".row.rounds a")) == len(browser.each("table.rounds tbody tr")) == 3
    assert all(box["width"] > 5 and box["height"] > 10 for box in browser.each(".node path.productive", BOX))
    assert browser.each(".mark.failure[href]", "e.closest('.row').title") == ["ash", "birch", "birch"]
    assert any(
        "Traceback" in text and "ValueError: loss is NaN" in text for text in browser.each("#failures pre")
    )
    browser.evaluate("document.querySelector('a.mark.failure').click()")
    assert "on ash" in browser.evaluate("document.querySelector(':target').closest('details').innerText")


def test_two_hundred_nodes_fit_and_the_troubled_ones_stand_out(browser, show, tmp_path):
    big_job(tmp_path)
    show(tmp_path)
    assert browser.each(".row.node", "e.title") == [f"gpu-{number}" for number in range(200)]
    assert browser.each(".eventful .name") == ["gpu-17", "gpu-63", "gpu-96", "gpu-142"]
    assert browser.each(".timeline", BOX)[0]["height"] < 1100
    names = [box for box in browser.each(".node .name span", BOX) if box["height"]]
    assert len(names) > 15
    assert all(above["bottom"] <= below["top"] for above, below in zip(names, names[1:], strict=False))  # noqa: RUF007
    (track,), (mark,) = (browser.each(f"[title=gpu-17] {part}", BOX) for part in (".track", ".mark"))
    assert (mark["x"] + mark["width"] / 2 - track["x"]) / track["width"] == pytest.approx(
        7001 / 28_801, abs=0.002
    )


@pytest.mark.parametrize("width", [1280, 400])
def test_the_plot_of_step_time_spans_the_runs_of_a_training(browser, show, tmp_path, width):
    training(tmp_path, section="<img src=x>")
    show(tmp_path, width)
    (track,), (line,) = (browser.each(f".plot {part}", BOX) for part in ("svg", ".pace"))
    assert browser.each(".plot .name span") == ["0", "500 ms", "1 s", "1.5 s"]
    heights = [(track["bottom"] - line[edge]) / track["height"] for edge in ("bottom", "top")]
    assert heights == pytest.approx([0.5 / 1.5, 1 / 1.5], abs=0.02) and line["width"] > 0.98 * track["width"]
    places = [(box["x"] + 4 - track["x"]) / track["width"] for box in browser.each(".plot .event", BOX)]
    assert places == pytest.approx([at / 4320 for at in (1020, 2020, 3240)], abs=0.005)
    assert browser.each(".plot .event", "e.classList[1]") == ["restart", "resize", "rerun"]
    assert browser.each(".event.resize", "e.title") == ["from 8 to 4 workers: node birch left"]
    assert browser.each(".plot .saves", "e.getAttribute('d').split('M').length - 1") == [39]
    assert browser.each("table.runs td:first-child") == ["00000001", "00000003"]
    assert browser.each("table.sections td")[:2] == ["<img src=x>", "8 min"] and browser.each("img") == []


def test_workers_text_stays_text(browser, show, tmp_path):
    text = """"'></pre></title></style><script>document.title='ran'</script><img src=x>&amp;""" + "W" * 300
    log = Log(tmp_path, text, id="a", job_id=text).start(0, 1).notice("silence", 0, 3, text).stop(0, 9, 8)
    log.judge(0, 9, failure("a", 0, 7, text, text) | {"node": text}).end(10, text, 1, text)
    show(tmp_path)
    assert browser.each("script, img") == []
    assert browser.each("#failures pre") == browser.each(".row.node", "e.title") == [text]
    assert browser.evaluate("document.title").startswith(text)
    assert text in browser.each("#notices summary")[0]
