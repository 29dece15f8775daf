"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const PAGE = 10;

// Every string reaches the page through append(), which makes a text node of it and never parses it.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child !== null));
  return node;
}

const fact = (name, value) => (value === null ? null : element("span", "", `${name} ${value}`));
const named = (arm, name) => element("span", "", arm === null ? null : element("span", `key arm-${arm % 8}`), name);
const outcome = (value) => (value === 1 ? "right" : value === 0 ? "wrong" : "");
const mark = (value) => element("b", outcome(value), { right: "✓", wrong: "✗" }[outcome(value)] ?? ` ${value} `);

const turn = ([role, text]) => element("div", role === "assistant" ? "turn" : "turn heard", element("b", "", role), text);

function answer(facts, said) {
  const reply = element("div", "reply", ...(said.turns?.map(turn) ?? [said.text]));
  return element("div", "", element("div", "facts", ...facts, fact("ended:", said.ended ?? null)), reply);
}

function row(problem, answers) {
  const reference = element("div", "facts", fact("reference", problem.reference));
  const asked = element("div", "", element("div", "question", problem.question), reference);
  return element("div", "row", asked, element("div", "answers", ...answers));
}

function drawItem(item) {
  const draw = (each) => {
    const marks = element("span", "", ...each.values.map(mark));
    return answer([named(each.arm, each.side), marks, fact("answer", each.prediction)], each);
  };
  return row(item, item.answers.map(draw));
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
  return row(rollout, [answer(facts, rollout)]);
}

const FILTERS = {
  arm: (rollout, wanted) => rollout.arm === Number(wanted),
  step: (rollout, wanted) => rollout.step === Number(wanted),
  outcome: (rollout, wanted) => (wanted === "truncated" ? rollout.truncated : outcome(rollout.correct) === wanted),
};

function viewer(id, rows, draw) {
  const section = document.getElementById(id);
  if (!section) return;
  const [search, count, list, more] = ["input", "output", ".rows", ".more"].map((name) => section.querySelector(name));
  const selects = [...section.querySelectorAll("select")];
  const words = (said) => said.turns?.map(([, text]) => text) ?? said.text;
  const texts = rows.map((each) =>
    [each.id, each.question, each.reference, ...(each.answers ?? [each]).flatMap(words)].join("\n").toLowerCase(),
  );
  let found = [];
  function extend(size) {
    list.append(...found.slice(list.children.length, list.children.length + size).map(draw));
    more.hidden = list.children.length >= found.length;
  }
  function refresh() {
    const wanted = search.value.toLowerCase();
    const chosen = selects.filter((select) => select.value);
    const passes = (each) => chosen.every((select) => FILTERS[select.name](each, select.value));
    found = rows.filter((each, index) => texts[index].includes(wanted) && passes(each));
    count.textContent = `${found.length.toLocaleString("en")} found`;
    list.replaceChildren();
    extend(PAGE);
  }
  search.addEventListener("input", refresh);
  for (const select of selects) select.addEventListener("change", refresh);
  more.addEventListener("click", () => extend(5 * PAGE));
  refresh();
}

const steps = [...new Set(data.rollouts.map((rollout) => rollout.step))].sort((a, b) => a - b);
document.querySelector("select[name=step]")?.append(...steps.map((step) => new Option(`step ${step}`, step)));
viewer("items", data.items, drawItem);
viewer("rollouts", data.rollouts, drawRollout);

for (const button of document.querySelectorAll("[data-toggle]")) {
  button.addEventListener("click", () => {
    const [arm, shown] = [button.dataset.toggle, button.ariaPressed === "false"];
    for (const each of document.querySelectorAll(`[data-toggle="${arm}"]`)) each.ariaPressed = String(shown);
    for (const line of document.querySelectorAll(`[data-arm="${arm}"]`)) line.classList.toggle("off", !shown);
  });
}
