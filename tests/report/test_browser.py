"""The page in a real, headless Chromium. Opening a page fails a test if it logs an error or makes a request."""

import json
import math
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.report.folders import evaluation_line, report, result, set_results, step_line, write_needle, write_run
from tests.support.system import unavailable

pytestmark = pytest.mark.slow


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path):
        self.driver.get(path.as_uri())
        self.wait_for_charts()
        return self

    def wait_for_charts(self):
        """Wait until each chart that is not collapsed is drawn."""
        is_done = """return document.body.ariaBusy === "false"
            && !document.querySelector(".chart:not([data-drawn], details:not([open]) .chart)")"""
        WebDriverWait(self.driver, 120, poll_frequency=0.05).until(lambda driver: driver.execute_script(is_done))
        assert self.driver.get_log("browser") == []
        assert self.requests() == []

    def requests(self):
        """Return the addresses that the page has tried to load since the last call, other than its own."""
        events = [json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance")]
        sent = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
        urls = [request["request"]["url"] for request in sent if request["documentURL"] == self.driver.current_url]
        return [url for url in urls if url != self.driver.current_url and not url.startswith("data:")]

    def open_everything(self):
        self.driver.execute_script("document.querySelectorAll('details').forEach((part) => part.open = true)")
        self.wait_for_charts()

    def find(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((element) => {expression})"
        return self.driver.execute_script(script, selector)

    def texts(self, selector):
        return [" ".join(text.split()) for text in self.each(selector, "element.textContent")]

    def tooltip(self, selector):
        """Move the mouse to an element of a chart, and return the lines of the tooltip."""
        element = self.find(selector)[0]
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        ActionChains(self.driver, duration=0).move_to_element(element).move_by_offset(1, 1).perform()
        section = selector.split()[0]
        return WebDriverWait(self.driver, 30).until(lambda _: self.texts(f"{section} .hovertext .line"))


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and chromedriver):
        unavailable("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "window-size=1280,900"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags.append(f"user-data-dir={tmp_path_factory.mktemp('profile')}")
    if os.geteuid() == 0:  # Chromium's sandbox does not start as root.
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:
        yield Page(driver)


def test_three_runs_are_overlaid_in_their_colors(page, tmp_path):
    folders = []
    for number, name in enumerate(["a/run", "b/run", "unevaluated"], 1):
        lines = [step_line(step, loss=number / step) for step in range(1, 5)]
        if name != "unevaluated":
            lines += [evaluation_line(step, set_results(loss)) for step, loss in [(0, 3.0), (4, float(number))]]
        folders.append(write_run(tmp_path / name, lines, settings={"train": {"lr": number / 10, "seed": 0}}))
    page.open(report(tmp_path / "page.html", *folders))

    assert page.texts(".run h3") == ["a/run", "b/run", "unevaluated"]
    assert page.texts("#differences tbody :is(th, td)") == ["train.lr", "0.1", "0.2", "0.3"]
    colors = page.each(".run", "element.style.borderLeftColor")
    loss_lines = "#training > .charts figure:first-child .js-line"
    assert len(set(colors)) == 3 and page.each(loss_lines, "element.style.stroke") == colors
    assert page.each("#evaluation figure:first-child .js-line", "element.style.stroke") == colors[:2]
    by_length = "#breakdowns details:first-of-type figure:first-child .chart"
    assert page.each(by_length, "element.data.map((trace) => trace.y[0])") == [[3, 1, 3, 2]]

    page.find(".show-run")[0].click()
    page.wait_for_charts()
    assert page.each(loss_lines, "element.style.stroke") == colors[1:]
    page.find(".log-scale")[0].click()
    page.wait_for_charts()
    assert page.each("#training > .charts .chart", "element._fullLayout.yaxis.type") == ["log", "linear", "linear"]


def test_a_run_of_100000_steps_is_thinned_and_keeps_its_spike(page, tmp_path):
    lines = [{"step": step, "loss": 1 + step % 7 / 10} for step in range(1, 100_001)]
    lines[61_233]["loss"], lines[500]["loss"] = 40.0, math.nan
    page.open(report(tmp_path / "page.html", write_run(tmp_path / "run", lines, planned_steps=100_000)))

    ((extremes, means),) = page.each("#training .chart", "element.data")
    assert len(extremes["x"]) <= 1002 and extremes["x"][-1] == 100_000
    assert extremes["y"][extremes["x"].index(61_234)] == 40
    assert means["y"][0] == pytest.approx(sum(line["loss"] for line in lines[:200]) / 200)
    thinning_note, nan_note = page.texts("#training .note")
    assert "thinned" in thinning_note and nan_note.startswith("1 value is NaN")


def test_a_folder_with_only_needle_results(page, tmp_path):
    write_needle(tmp_path / "run", "base", "org/base", lambda length, depth: depth, ("single", "multi"))
    page.open(report(tmp_path / "page.html", tmp_path / "run"))
    assert page.texts(".status") == ["Needle results only"] and page.texts("h2") == ["Needle retrieval"]
    assert page.texts("#needle details:first-of-type g.xtick") == ["4Ki", "32Ki"]
    assert page.texts("#needle details:first-of-type .heatmap-label") == ["0%", "0%", "50%", "50%", "100%", "100%"]
    tops = page.each("#needle details:first-of-type .heatmap-label", "element.getBoundingClientRect().top")
    assert tops == sorted(tops) and len(page.find("#needle image")) == 2


def test_users_text_stays_text(page, tmp_path):
    markup = "</script><!--<img src=x onerror=alert(1)><a href='x'>\"a\"</a>"
    label = "<b>&lt;%{x}$a$\ud800"  # This is short enough for an axis. Plotly could interpret each part of it.
    shown_label = "<b>&lt;%{x}$a$\\ud800"
    metrics = {"loss": math.nan, "token_accuracy": 0.5, markup: math.inf}
    results = {
        "examples": 4,
        **metrics,
        "by_group": {markup: [{"value": value, "examples": 2, "loss": 1.0} for value in (label, "2024-01-01")]},
        "confusion_matrix": {"labels": [label], "counts": [[3]]},
    }
    example = result(1, loss=math.nan, id={"a": markup}, source=markup, groups={markup: markup}, set=markup)
    example |= {"expected": markup + "\ud800", "predicted": "x" * 2_000_000}
    folder = write_run(
        tmp_path / "<i>%{y}&amp;",
        [step_line(1), evaluation_line(1, results, **{markup: results})],
        settings={"model": {"name": markup}, markup: [markup]},
        results=[example],
    )
    write_needle(folder, "<u>", markup, lambda length, depth: 1, [markup])
    output = report(tmp_path / "page.html", folder)
    page.open(output).open_everything()

    assert page.find("main :is(img, a, b, i, u)") == []
    assert page.texts("h1") == [folder.name] and page.driver.title.startswith(folder.name)
    assert page.texts(".example .source") == [markup] and page.texts(".expected p") == [markup + "\\ud800"]
    assert page.texts("#needle summary") == [markup] and markup in page.texts("#settings td")
    assert page.texts("#breakdowns summary")[0] == f"By {markup}"
    assert page.texts("#breakdowns g.ytick")[:2] == [shown_label, "2024-01-01"]
    assert page.texts("#confusion g.xtick")[0] == shown_label
    assert page.tooltip("#training .point") == [folder.name, "step 1: 2"]
    assert page.tooltip("#breakdowns .point") == ["step 1", shown_label, "1.0000 on 2 examples"]
    assert page.tooltip("#confusion .heatmap-label")[0] == f"expected {shown_label}"
    assert page.texts(".results strong")[:3] == ["NaN", "50.0%", "inf"]
    assert "x" * 1000 not in output.read_text()
    assert page.each("html", "element.scrollWidth <= element.clientWidth") == [True]


def test_the_policy_blocks_any_other_script_and_any_file(page, tmp_path):
    output = report(tmp_path / "page.html", write_run(tmp_path / "run", [step_line(1)]))
    assert page.open(output).find(".modebar-btn") == []  # One of Plotly's buttons uploads the chart.

    image = tmp_path / "image.svg"
    image.write_text('<svg xmlns="http://www.w3.org/2000/svg" width="5" height="5"/>')
    added = '<script>document.title = "ran"</script><img src="image.svg">'
    output.write_text(output.read_text().replace("<main>", "<main>" + added))
    page.driver.refresh()
    assert page.driver.title != "ran" and page.each("img", "element.naturalWidth") == [0]
    # The checks that every other test relies on do notice both.
    assert "Content Security Policy" in str(page.driver.get_log("browser"))
    assert set(page.requests()) == {image.as_uri()}
