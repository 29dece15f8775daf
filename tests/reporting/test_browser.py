"""The report in headless Chromium."""

import shutil

import pytest

import solorl
from benchmarks.browser import chromium
from solorl import durable
from solorl.reporting import rollouts
from tests import runs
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


@pytest.fixture
def three(browser, three_arms):
    browser.open(three_arms.folder / "report.html")
    yield browser
    assert browser.console() == []


def choose(page, section, **values):
    for name, value in values.items():
        options = f"#{section} select[name={name}] option"
        place = page.evaluate(f"[...document.querySelectorAll('{options}')].map((each) => each.value)").index(value)
        page.click(f"{options}:nth-child({place + 1})")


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
    boxes = browser.evaluate(
        "[...document.querySelectorAll('svg:not(.key)')].map((svg) => svg.getBoundingClientRect())"
    )
    assert boxes and all(box["left"] >= 0 and box["right"] <= width and box["width"] > 250 for box in boxes)


def test_back_and_a_sent_link_restore_the_view(three, three_arms):
    def view():
        controls = "[...document.querySelectorAll('input, select')].map((each) => each.value)"
        hidden = "document.querySelectorAll('.off').length"
        return texts(three, "#rollouts .row, output"), three.evaluate(controls), three.evaluate(hidden)

    unfiltered = view()
    choose(three, "rollouts", arm="1", step="2")
    three.type("#rollouts input", "what is")
    three.click("#learning [data-toggle='0']")
    filtered, link = view(), three.evaluate("document.getElementById('link').hash")
    assert all(now != before for now, before in zip(filtered, unfiltered, strict=True))
    three.leave_and_return()
    assert view() == filtered
    three.open(three_arms.folder / "report.html", fragment=link)
    assert view() == filtered
    three.open(three_arms.folder / "report.html", fragment="#none?rollouts.arm=<b>&hide=x&rollouts.x=1")
    assert view() == unfiltered


def test_the_navigation_reaches_every_section_and_keeps_the_filters(three):
    sections = three.evaluate("[...document.querySelectorAll('section')].map((each) => each.id)")
    choose(three, "rollouts", seed="1")
    for name in sections[:-1]:
        three.click(f"nav a[href^='#{name}']")
        top = three.evaluate(f"new Promise((done) => setTimeout(() => done({name}.getBoundingClientRect().top), 50))")
        assert 0 <= top < 100 and texts(three, "#rollouts output") == ["72 found"]


def test_long_replies_give_whole_steps_and_a_line_on_the_rest(browser, tiny_model, tmp_path, monkeypatch):
    solorl.train(runs.recipe(tiny_model, steps=4, rollouts=64), tmp_path, quiet=True)
    for path in tmp_path.glob("journal/*.prepare"):
        batch = durable.read_sealed(path)
        durable.write_sealed(path, batch | {"rollouts": [row | {"text": "x" * 3000} for row in batch["rollouts"]]})
    monkeypatch.setattr(rollouts, "_BYTES", 750_000)
    browser.open(solorl.report(tmp_path))
    assert "192 of 256 rollouts: those of 3 of the 4 steps" in texts(browser, "#rollouts > .note")[0]
    choose(browser, "rollouts", step="4")
    browser.click("#rollouts .more")
    assert texts(browser, "#rollouts .reply") == ["x" * 3000] * 64


def test_a_rollout_opens_to_its_prompt_prefill_terms_and_error(browser, three_arms, tmp_path):
    run = shutil.copytree(three_arms.folder / "still/seed-0", tmp_path / "run")
    batch = durable.read_sealed(run / "journal/000001.prepare")
    first = batch["rollouts"][0]
    first["score"]["error"] = "the time limit"
    durable.write_sealed(run / "journal/000001.prepare", batch)
    browser.open(solorl.report(run))
    choose(browser, "rollouts", outcome="error")
    browser.click("#rollouts summary")
    (prompt,), shown = texts(browser, ".prompt"), browser.evaluate("document.querySelector('#rollouts .row').innerText")
    assert "Be brief." in prompt and first["question"] in prompt and prompt.endswith("assistant\nSo:")
    assert texts(browser, "#rollouts mark") == ["So:", "So:"] and "Error: the time limit" in shown
    assert all(f"{name}: {value:g}" in shown for name, value in first["score"]["terms"].items())


def test_rollouts_are_filtered_by_reward_and_seed(three, three_arms):
    folders = sorted(three_arms.folder.glob("*/seed-1"))
    steps = [durable.read_sealed(path)["rollouts"] for run in folders for path in run.glob("journal/*.prepare")]
    rewards = [row["score"]["reward"] for step in steps for row in step]
    choose(three, "rollouts", seed="1", reward="0.5")
    assert rewards.count(0.5) and texts(three, "#rollouts output") == [f"{rewards.count(0.5)} found"]
    choose(three, "rollouts", reward="")
    three.type("#rollouts [name=least]", "0.4")
    assert texts(three, "#rollouts output") == [f"{sum(reward >= 0.4 for reward in rewards)} found"]


def test_a_curve_gives_its_values_to_the_pointer_and_the_keyboard(browser, three_arms):
    run, chart = three_arms.folder / "still/seed-0", "svg[aria-label='Training reward against rollouts']"
    rewards = [row["reward_mean"] for row in runs.rows(run / "metrics.jsonl")]
    browser.open(run / "report.html")
    browser.point_at(chart)
    assert texts(browser, ".reading div") in [[f"run, seed 0: {rewards[n]:.4g} at {8 * n + 8}"] for n in (0, 1)]
    browser.type(chart, "\ue010")  # End
    assert texts(browser, ".reading div") == [f"run, seed 0: {rewards[-1]:.4g} at 24"]


def test_hiding_an_arm_rescales_the_axes(three):
    def ticks():
        labels = 'svg[aria-label="Reply length"] .ticks [text-anchor=end]'
        return [float(label) for label in texts(three, labels)]

    before = ticks()
    three.click("#health [data-toggle='1']")
    assert max(ticks()) <= 4 < max(before)
    three.click("#health [data-toggle='1']")
    assert ticks() == before


def test_the_items_that_one_arm_gained_and_lost_against_another(three, three_arms):
    def totals(arm):
        seeds = [runs.rows(path) for path in (three_arms.folder / arm).glob("*/eval.jsonl")]
        return {rows[0]["question"]: sum(row["value"] for row in rows) for rows in zip(*seeds, strict=True)}

    ours, theirs, seen = totals("fast"), totals("long"), 0
    for change, sign in (("gained", 1), ("lost", -1)):
        choose(three, "items", side="fast", against="long", change=change)
        three.evaluate("document.querySelector('#items .more').click()")
        wanted = [question for question in ours if sign * (ours[question] - theirs[question]) > 0]
        assert sorted(texts(three, "#items .question")) == sorted(wanted)
        assert len(texts(three, "#items .reply")) == 2 * len(wanted)
        seen += len(wanted)
    assert seen


def test_the_two_best_arms_have_their_difference(three, three_arms):
    means = {
        arm: sum(each["accuracy"]) / 2
        for arm, each in durable.read_json(three_arms.folder / "verdict.json")["arms"].items()
    }
    first, second, _ = sorted(means, key=lambda arm: -means[arm])
    cells = texts(three, "h3 + .scroll td")
    assert cells[:3] == [first, second, f"{100 * (means[first] - means[second]):+.2f}"] and " to " in cells[3]


@pytest.mark.parametrize("part", [".", "long/seed-1"])
def test_the_copied_recipe_runs_it_again(browser, three_arms, tmp_path, part):
    folder = three_arms.folder / part
    browser.open(folder / "report.html")
    (tmp_path / "recipe.toml").write_text(texts(browser, "#recipe pre")[0])
    (solorl.compare if part == "." else solorl.train)(tmp_path / "recipe.toml", tmp_path / "again", quiet=True)
    for run in [path.parent for path in folder.rglob("final")]:
        assert runs.outcome(tmp_path / "again" / run.relative_to(folder)) == runs.outcome(run)


def test_arms_names_stay_while_a_table_scrolls_on_a_phone(browser, three_arms):
    browser.open(three_arms.folder / "report.html", 360)
    table, edge = "document.querySelector('#verdict .scroll')", "querySelector('td').getBoundingClientRect().left"
    before = browser.evaluate(f"{table}.{edge}")
    assert browser.evaluate(f"{table}.scrollLeft = 200, {table}.scrollLeft") > 100
    assert browser.evaluate(f"{table}.{edge}") == before


def test_arms_differ_by_more_than_colour(three):
    lines = "[...document.querySelectorAll('#learning .legend polyline')]"
    assert len(set(three.evaluate(f"{lines}.map((line) => getComputedStyle(line).strokeDasharray)"))) == 3
