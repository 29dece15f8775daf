import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solorl.errors import InputError
from solorl.records import Problem, Reply, Score
from solorl.tasks.rewards import RewardOptions, Rewards


def rewards(*names, **options):
    return Rewards(RewardOptions(rewards=list(names), **options))


def score(scorer, text, reference="15", **reply):
    return scorer.score([Reply(Problem("p", "question", reference), text, **reply)])[0]


@pytest.mark.parametrize(
    ("text", "finished", "reward", "correct"),
    [
        (r"\boxed{15}", True, 1.0, 1.0),
        (r"\boxed{15}", False, 0.9, 1.0),
        ("It is 15.", True, 0.9, 1.0),
        (r"<think>\boxed{15}</think>15", True, 0.9, 1.0),
        (r"\boxed{16}", True, 0.0, 0.0),
        ("16", True, -0.1, 0.0),
    ],
)
def test_math_pays_for_correctness_and_charges_for_format(text, finished, reward, correct):
    result = score(Rewards(RewardOptions()), text, finished=finished)
    assert (result.reward, result.correct) == (pytest.approx(reward), correct)


def test_a_thought_that_the_prompt_opened_earns_the_full_reward():
    text = r"3*5</think>\boxed{15}"
    assert score(rewards("math"), text, thinking=True) == Score(1.0, 1.0, {"math": 1.0}, "15")
    terms = {"think_format": 1.0, "think_accuracy": 2.0, "think_conciseness": 0.0, "think_length": -0.0021}
    assert score(rewards("think"), text, thinking=True) == Score(pytest.approx(2.9979), 1.0, terms, "15")


@pytest.mark.parametrize(
    ("text", "formatted", "accuracy", "conciseness"),
    [
        ("<think>15</think> ", 0.5, 0, -0.5),
        ("<think>15", 0, 0, -0.5),
        ("15", 0, 2, 0),
        ("<think>a</think>150", 1, 0, 0),
        (f"<think>{'a' * 20}</think>15", 1, 2, 0),
        (f"<think>{'a' * 21}</think>15", 1, 2, -0.5),
    ],
)
def test_think_scores_its_terms_one_by_one(text, formatted, accuracy, conciseness):
    assert list(score(rewards("think"), text).terms.values()) == [formatted, accuracy, conciseness, -len(text) / 10_000]


def test_weights_scale_the_sum_but_not_the_logged_terms_or_correctness():
    scorer = rewards("think", reward_weights={"think_accuracy": 0.25, "think_conciseness": 0, "think_length": 0})
    assert score(scorer, "<think></think>15") == Score(1.5, 1.0, {"think_format": 1.0, "think_accuracy": 2.0}, "15")


def test_eval_reward_chooses_the_judge_even_if_it_earns_nothing():
    assert score(rewards("exact", "math"), "15.0").correct == 0
    result = score(rewards("exact", "math", eval_reward="math", reward_weights={"math": 0}), "15.0")
    assert result == Score(0.0, 1.0, {"exact": 0.0}, "15.0")


@pytest.mark.parametrize(
    ("term", "reference", "right", "wrong"),
    [
        (
            "exact",
            "New York",
            [" New  York\n", "Answer: New York.", r"\boxed{\text{New York}}"],
            ["new york", "York", ""],
        ),
        ("exact", "033", ["033", "<think>33</think>033"], ["33", "<think>033"]),
        ("exact", "St. Louis, since 1764", ["St. Louis, since 1764"], ["St. Louis"]),
        (
            "choice",
            "B",
            [
                "B",
                "b.",
                "(B) Paris",
                "B) Paris",
                r"\boxed{\textbf{(B)}}",
                "A is out. The answer is **B**.",
                "I pick (B).",
            ],
            [
                "A",
                "Both",
                "Answer: B or C",
                "Answer: B, C",
                "B and D",
                "(A) (B)",
                "(B) (C)",
                "I pick (B) or C",
                "AB",
                "",
            ],
        ),
        ("choice", "(A) Rome", ["Answer: A", "Answer: option A, Rome"], ["A dog.", "The answer is a city", "I think"]),
        (
            "choice",
            "D",
            [
                r"So \boxed{5}. The answer is (D).",
                r"So \boxed{x}. Answer: D",
                r"So \boxed{F = 20}, which is option D.",
                "\\boxed{12}\n\nD",
                r"Answer: D, since \boxed{t = 3}",
                r"\boxed{D} because \boxed{t = 3}",
                r"\boxed{A}. Wait, no. Answer: D",
            ],
            [r"\boxed{A} or \boxed{D}", r"\boxed{D}. Wait, no. Answer: A", r"(D) fails, so \boxed{7}", "Answer: AD"],
        ),
        *(
            (
                "choice",
                reference,
                ["BD", "Answer: D, B", "The answer is B and D.", r"\boxed{B}, \boxed{D}", "Answer: (B) 4 and (D) 8"],
                ["B", "Answer: B or D", "Answer: B, C, D", r"\boxed{B} or \boxed{D}"],
            )
            for reference in ("BD", "B, D", "(B)(D)", '["B", "D"]')
        ),
        ("choice", r"\textbf{(C) }\frac12", ["C", r"\boxed{0.5}"], [r"\boxed{0.5} Answer: B", r"\boxed{3}"]),
        ("choice", "3", ["Answer: 3", r"\boxed{(3)}"], ["C", "2"]),
        ("exact", '["New York"]', ["New York", '["New York"]'], ["York"]),
        ("exact", "Oslo", ["[THINK]Bergen[/THINK]Oslo"], [r"\boxed{Bergen} or \boxed{Oslo}", "[THINK]Oslo"]),
        ("first_integer", "(12)", ["-12"], ["12"]),
        ("first_integer", "79", ["The answer is 79, since 80", " 079.", "79,60"], ["60 or 79", "790", "-79", "none"]),
        ("first_integer", "-1200", ["It is -1,200."], ["1200", "-1"]),
        ("first_integer", "1/2", [], ["1", "1/2"]),
    ],
)
def test_matching_terms_pay_for_the_reference_alone(term, reference, right, wrong):
    scorer = rewards(term)
    assert [text for text in right + wrong if score(scorer, text, reference).reward == 1] == right


def test_a_regex_with_a_group_judges_its_last_match():
    scorer = rewards("regex", reward_regex=r"<a>(.*?)</a>")
    assert scorer.needs_reference
    assert score(scorer, "<a>3</a> <a> 15 </a>") == Score(1.0, 1.0, {"regex": 1.0}, "15")
    assert score(scorer, "<a>15</a> <a>3</a>").reward == score(scorer, "15").reward == 0


def test_a_regex_that_names_a_thoughts_mark_sees_it():
    scorer = rewards("regex", reward_regex=r"</reasoning>\s*<a>(.*?)</a>")
    assert score(scorer, "<reasoning>3 * 5</reasoning> <a>15</a>").reward == 1


def test_an_index_beside_lettered_options_fails_its_own_ideal_reply():
    scorer, problem = rewards("choice"), Problem("p", "Which is prime? (A) 4 (B) 7 (C) 9", "1")
    assert scorer.score([Reply(problem, scorer.ideal_reply(problem))])[0].correct == 0


@pytest.mark.parametrize("reference", ["lima", "12", '["Lima"]'])
def test_the_text_of_an_option_stands_for_its_letter(reference):
    question = "Plan A. Pick one.\nA. 4\nB. %s\nC. Quito\n\nGive a letter." % ("12" if reference == "12" else "Lima.")
    replies = [Reply(Problem("p", question, reference), f"Answer: {letter}") for letter in "ABC"]
    assert [score.reward for score in rewards("choice").score(replies)] == [0, 1, 0]


@pytest.mark.parametrize(
    ("term", "reference"),
    [
        *(("choice", reference) for reference in ("Lima", "12", '["A", "C"]', "AC", r"\textbf{(C) }12", "['B']")),
        *(("first_integer", reference) for reference in ("(40)", "['40']", "$(1,250)")),
        *(("math", reference) for reference in ("(40)", "['40']", "np.sqrt(3)", "(C) 12", '["a", "b"]', "80-")),
        ("exact", '["New York"]'),
    ],
)
def test_a_stored_form_that_can_be_paid_passes_its_own_ideal_reply(term, reference):
    scorer, problem = rewards(term), Problem("p", "Which? (A) Quito (B) Lima (C) 12", reference)
    assert scorer.score([Reply(problem, scorer.ideal_reply(problem))])[0].correct == 1


def test_think_pays_for_a_thought_in_any_familys_marks():
    for text in ("[THINK]3*5[/THINK]15", "<|channel|>analysis<|message|>3*5<|end|><|channel|>final<|message|>15"):
        assert list(score(rewards("think"), text).terms.values())[:2] == [1, 2]


def test_a_regex_without_a_group_pays_for_form_and_leaves_judging_to_others():
    assert not rewards("regex", reward_regex=r"^\d+$").needs_reference
    assert score(rewards("regex", "exact", reward_regex=r"^\d+$"), "16") == Score(1, 0, {"regex": 1, "exact": 0}, "16")


@pytest.mark.parametrize(
    ("term", "reference"),
    [
        ("math", r"\frac12"),
        ("think", "a\n#### 1,200"),
        ("exact", "New York"),
        ("choice", "C"),
        ("first_integer", "033"),
    ],
)
def test_the_ideal_reply_is_accepted(term, reference):
    scorer = rewards(term)
    assert (scorer.needs_reference, scorer.columns) == (True, frozenset())
    assert score(scorer, scorer.ideal_reply(Problem("p", "question", reference)), reference).correct == 1


@pytest.mark.parametrize("reference", [None, "", "proof", "notfound"])
def test_an_unusable_reference_never_earns_a_reward(reference):
    for text in (str(reference), rf"\boxed{{{reference}}}"):
        assert score(rewards("math", "exact", "choice", "first_integer"), text, reference).reward <= 0


def test_a_grader_that_gave_up_is_recorded(monkeypatch):
    from solorl.tasks.grading import grader, worker

    def give_up(answer, reference):
        raise worker.LimitExceeded("too slow")

    monkeypatch.setattr(grader.WORKER, "equal", give_up)
    assert score(rewards("math"), r"\boxed{q+17}") == Score(0.0, 0.0, {"math": 0.0}, "q+17", "too slow")


def test_identity_follows_weights_patterns_and_the_judge():
    def identity(**options):
        return str(rewards("math", "regex", **{"reward_regex": "(a)"} | options).identity())

    changes = [{}, {"reward_regex": "(b)"}, {"reward_weights": {"math": 2}}, {"eval_reward": "regex"}]
    assert len({identity(**change) for change in changes}) == 4
    assert identity() == identity(reward_weights={"math": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rewards": ["maths"]}, "task.rewards: .* Did you mean 'math'"),
        ({"rewards": ["think", "think_format"]}, "task.rewards holds think_format twice"),
        ({"rewards": "think", "reward_weights": {"conciseness": 0}}, "reward_weights: .* mean 'think_conciseness'"),
        ({"reward_weights": {"math": 0}}, "task.reward_weights switches every term off"),
        ({"eval_reward": "exact"}, "task.eval_reward: .* The terms are: math"),
        ({"rewards": ["regex"]}, "Set task.reward_regex"),
        ({"rewards": ["regex"], "reward_regex": "("}, "task.reward_regex is not a regular expression"),
        ({"reward_regex": "a"}, 'Add "regex" to task.rewards'),
        ({"rewards": ["math:pi"]}, "task.rewards: pi is not a Python function"),
        ({"rewards": [dict]}, "task.rewards: dict is a class"),
    ],
)
def test_bad_options_name_the_key_and_the_way_out(options, message):
    with pytest.raises(InputError, match=message):
        Rewards(RewardOptions(**options))


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.text())
def test_any_reply_gets_the_sum_of_its_terms(text):
    result = score(rewards("math", "think", "exact", "choice", "first_integer"), text)
    assert result.reward == pytest.approx(sum(result.terms.values()))
    assert Score.from_json(result.to_json()) == result


def test_weights_may_be_a_list_in_the_order_of_the_rewards():
    def own(completions):
        return [1.0]

    by_name = {"own": 2, "exact": 3, "own_2": 0} | dict.fromkeys(rewards("think").identity(), 0.5)
    entries = own, "think", "exact", own
    assert (
        rewards(*entries, reward_weights=[2, 0.5, 3, 0]).identity()
        == rewards(*entries, reward_weights=by_name).identity()
    )
    with pytest.raises(ValueError, match="2 weights for 4 entries"):
        rewards(*entries, reward_weights=[1, 2])


def test_without_rewards_a_term_may_still_judge():
    assert score(rewards(), "15") == Score(None, None) and not rewards().needs_reference
    assert score(rewards(eval_reward="exact"), "15") == Score(None, 1.0, {}, "15")
    assert score(rewards(eval_reward="think"), "16").correct == 0
