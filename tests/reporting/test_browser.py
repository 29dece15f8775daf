"""The report in headless Chromium."""

import shutil

import pytest

from benchmarks.browser import chromium
from tests.reporting.pages import HOSTILE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("chromium") and shutil.which("chromedriver")), reason="needs Chromium"),
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser, finished_experiment):
    browser.open(finished_experiment.folder / "report.html")
    yield browser
    assert browser.console() == []


def texts(page, selector):
    return page.evaluate(f"[...document.querySelectorAll('{selector}')].map((node) => node.textContent)")


def test_a_script_in_a_completion_is_shown_and_not_run(page):
    page.click("#rollouts .more")
    for section in ("rollouts", "items"):
        replies = texts(page, f"#{section} .reply")
        assert replies and all(reply.startswith(HOSTILE) for reply in replies)
    assert page.evaluate("document.title").startswith("grpo vs kernel")
    assert page.evaluate("[document.scripts.length, document.images.length]") == [2, 0]
    assert page.evaluate("performance.getEntriesByType('resource')") == []


def test_rollouts_can_be_searched_and_filtered(page):
    assert texts(page, "#rollouts output") == ["96 found"]
    page.click("select[name=arm] option[value='1']")
    page.click("select[name=step] option[value='2']")
    assert texts(page, "#rollouts output") == ["16 found"]
    assert all("kernel" in row and "step 2" in row for row in texts(page, "#rollouts .row"))

    question = texts(page, "#rollouts .question")[0].partition("?")[0]
    page.type("#rollouts input", question.upper() + "?")
    assert {text.partition("?")[0] for text in texts(page, "#rollouts .question")} == {question}


def test_the_legend_hides_an_arm(page):
    lines = "[...document.querySelectorAll('.line')]"
    shown = f"{lines}.filter((line) => getComputedStyle(line).display != 'none').map((line) => line.dataset.arm)"
    assert set(page.evaluate(shown)) == {"0", "1"}
    page.click("#learning [data-toggle='0']")
    assert set(page.evaluate(shown)) == {"1"}


@pytest.mark.parametrize("width", [360, 768, 1600])
@pytest.mark.parametrize("part", [".", "grpo/seed-0"])
def test_the_page_and_its_plots_fit_the_screen(browser, finished_experiment, part, width):
    browser.open(finished_experiment.folder / part / "report.html", width)
    assert browser.evaluate("document.documentElement.scrollWidth") == width
    boxes = browser.evaluate("[...document.querySelectorAll('svg')].map((svg) => svg.getBoundingClientRect())")
    assert boxes and all(box["left"] >= 0 and box["right"] <= width and box["width"] > 250 for box in boxes)
