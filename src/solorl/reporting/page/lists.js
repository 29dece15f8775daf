// The lists of items and of rollouts, with their filters.
const data = JSON.parse(document.getElementById("data").textContent);
const PAGE = 10;
for (const rollout of data.rollouts) Object.assign(rollout, data.prompts[rollout.asked]);

const fact = (name, value) => (value === null ? null : element("span", "", `${name} ${value}`));
const named = (arm, name) => element("span", "", keyOf(arm), name);
const outcome = (value) => (value === 1 ? "right" : value === 0 ? "wrong" : "");
const mark = (value) => element("b", outcome(value), { right: "✓", wrong: "✗" }[outcome(value)] ?? ` ${value} `);
const prefilled = (text) => (text ? Object.assign(element("mark", "", text), { title: "The prefill" }) : null);
const turn = ([role, text]) => element("div", role === "assistant" ? "turn" : "turn heard", element("b", "", role), text);

function answer(facts, said, ...more) {
  const prefill = said.text?.startsWith(said.prefill ?? "") ? (said.prefill ?? "") : "";
  const parts = said.turns?.map(turn) ?? [prefilled(prefill), said.text.slice(prefill.length)];
  const heading = element("div", "facts", ...facts, fact("ended:", said.ended ?? null));
  return element("div", "", heading, element("div", "reply", ...parts), ...more);
}

function row(problem, answers) {
  const reference = element("div", "facts", fact("reference", problem.reference));
  const asked = element("div", "", element("div", "question", problem.question), reference);
  return element("div", "row", asked, element("div", "answers", ...answers));
}

function drawItem(item, { side, against }) {
  const draw = (each) => {
    const marks = element("span", "", ...each.values.map(mark));
    return answer([named(each.arm, each.side), marks, fact("answer", each.prediction)], each);
  };
  const wanted = (each) => !(side && against) || [side, against].includes(each.side);
  return row(item, item.answers.filter(wanted).map(draw));
}

function drawDetails({ prompt, prefill, terms }) {
  const end = prompt?.endsWith(prefill) ? prefill : "";
  const whole = prompt
    ? element("pre", "prompt", prompt.slice(0, prompt.length - end.length), prefilled(end))
    : element("p", "note", "The whole prompt needs the run's tokenizer, which is not at hand.");
  const paid = element("div", "facts terms", ...terms.map(([name, value]) => fact(`${name}:`, value ?? "none")));
  const note = end ? element("p", "note", "The marked text is the prefill, which the model did not write.") : null;
  return element("details", "", element("summary", "note", "The whole prompt and each reward term"), paid, whole, note);
}

function drawRollout(rollout) {
  const facts = [
    data.arms.length ? named(rollout.arm, `${data.arms[rollout.arm]}, seed ${rollout.seed}`) : null,
    fact("step", rollout.step),
    outcome(rollout.correct) ? mark(rollout.correct) : null,
    fact("reward", rollout.reward ?? "none"),
    fact("advantage", rollout.advantage),
    fact("answer", rollout.prediction),
    rollout.truncated ? element("span", "warn", "truncated") : null,
  ];
  const error = rollout.error ? element("p", "note fail", `Error: ${rollout.error}`) : null;
  return row(rollout, [answer(facts, rollout, error, drawDetails(rollout))]);
}

function rolloutPasses(rollout, wanted) {
  const { reward, truncated, error, correct } = rollout;
  const tests = {
    search: () => true,
    arm: (value) => rollout.arm === Number(value),
    seed: (value) => rollout.seed === value,
    step: (value) => rollout.step === Number(value),
    reward: (value) => reward === Number(value),
    least: (value) => reward !== null && reward >= Number(value),
    most: (value) => reward !== null && reward <= Number(value),
    outcome: (value) => ({ truncated, error })[value] || outcome(correct) === value,
  };
  return Object.entries(wanted).every(([name, value]) => !value || tests[name](value));
}

// Whether a side gained or lost this item against another. Unless they are chosen: the last side, and any other.
function changesOf(item, { side, against }) {
  const total = (each) => each.values.reduce((sum, value) => sum + value);
  const own = item.answers.find((each) => each.side === side) ?? item.answers.findLast((each) => each.side !== against);
  const others = item.answers.filter((each) => each !== own && (!against || each.side === against));
  const gaps = others.map((each) => total(own) - total(each));
  return { gained: gaps.some((gap) => gap > 1e-9), lost: gaps.some((gap) => gap < -1e-9) };
}

function itemPasses(item, wanted) {
  if (!(wanted.side || wanted.against || wanted.change)) return true;
  const changes = changesOf(item, wanted);
  return wanted.change ? changes[wanted.change] : changes.gained || changes.lost;
}

function itemTally(found, wanted) {
  const count = (name) => `${found.filter((item) => changesOf(item, wanted)[name]).length} ${name}`;
  return wanted.side && !wanted.change ? `: ${count("gained")}, ${count("lost")}` : "";
}

function list(id, rows, draw, passes, tally = () => "") {
  const section = document.getElementById(id);
  if (!section) return;
  const [count, shown, more] = ["output", ".rows", ".more"].map((name) => section.querySelector(name));
  const controls = all("input, select", section);
  const words = (said) => said.turns?.map(([, text]) => text) ?? said.text;
  const texts = rows.map((each) =>
    [each.id, each.question, each.reference, ...(each.answers ?? [each]).flatMap(words)].join("\n").toLowerCase(),
  );
  let [found, wanted] = [[], null];
  function extend(size) {
    shown.append(...found.slice(shown.children.length, shown.children.length + size).map((each) => draw(each, wanted)));
    more.hidden = shown.children.length >= found.length;
  }
  view.watchers.push(() => {
    for (const control of controls) {
      const value = view.state.get(`${id}.${control.name}`) ?? "";
      if (control.value !== value) control.value = value;
      if (control.selectedIndex === -1) control.selectedIndex = 0;
    }
    const now = Object.fromEntries(controls.map((control) => [control.name, control.value]));
    if (JSON.stringify(now) === JSON.stringify(wanted)) return;
    wanted = now;
    found = rows.filter((each, index) => texts[index].includes(wanted.search.toLowerCase()) && passes(each, wanted));
    count.textContent = `${found.length.toLocaleString("en")} found${tally(found, wanted)}`;
    shown.replaceChildren();
    extend(PAGE);
  });
  for (const control of controls) {
    const changed = () => change(id, `${id}.${control.name}`, control.value);
    for (const event of ["input", "change"]) control.addEventListener(event, changed);
  }
  more.addEventListener("click", () => extend(10 * PAGE));
}

list("items", data.items, drawItem, itemPasses, itemTally);
list("rollouts", data.rollouts, drawRollout, rolloutPasses);
