// The charts come drawn. This reads values off them, and draws them again when an arm is hidden.
const hiddenArms = () => view.state.get("hide")?.split(".") ?? [];
const plain = (value) => (value && Math.abs(value) < 1e-3 ? value.toExponential() : value.toLocaleString("en", { maximumFractionDigits: 6 }));

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// The same round ticks as axes.py gives.
function axisAround(values, [title, start, end], count) {
  let [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const size = Math.max(-low, high);
  if (size < 1e-100) [low, high] = [0, 1];
  else if (high - low <= 1e-4 * size) [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  const rough = (high - low) / count;
  const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough * 0.85);
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  const ticks = Array.from({ length: last - first + 1 }, (_, index) => Number(((first + index) * step).toPrecision(6)));
  return { title, start, end, ticks, place: (value) => start + ((end - start) * (value / step - first)) / (last - first) };
}

function tickLabel(value) {
  return Math.abs(value) < 1e4 ? plain(value) : value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 });
}

function chart(svg) {
  const [across, up, marked] = JSON.parse(svg.dataset.axes);
  const { width, height } = svg.viewBox.baseVal;
  const [cursor, reading] = [svg.querySelector(".cursor"), svg.nextElementSibling];
  const lines = all(".line", svg).map((node) => {
    const name = node.querySelector("title").textContent;
    return { node, name, arm: node.dataset.arm, faint: node.matches(".faint"), values: JSON.parse(node.dataset.values) };
  });
  let [visible, x, y, stops, stop, drawnWithout] = [[], null, null, [], -1, ""];

  function fit() {
    visible = lines.filter((line) => !hiddenArms().includes(line.arm));
    for (const line of lines) line.node.classList.toggle("off", !visible.includes(line));
    const points = visible.flatMap((line) => line.values);
    stops = [...new Set(visible.filter((line) => !line.faint).flatMap((line) => line.values.map(([a]) => a)))];
    stops.sort((a, b) => a - b);
    if (!points.length) return;
    x = axisAround([0, ...points.map(([a]) => a)], across, Math.floor(width / 80));
    y = axisAround([...(marked === null ? [] : [marked]), ...points.map(([, b]) => b)], up, Math.floor(height / 50));
    if (drawnWithout !== String(hiddenArms())) draw();
  }

  function draw() {
    drawnWithout = String(hiddenArms());
    const tick = (value, d, at) => [shape("path", { class: "grid", d }), shape("text", at, tickLabel(value))];
    svg.querySelector(".ticks").replaceChildren(
      ...x.ticks.flatMap((a) => tick(a, `M${x.place(a)} ${y.end}V${y.start}`, { x: x.place(a), y: y.start + 17, "text-anchor": "middle" })),
      ...y.ticks.flatMap((b) => tick(b, `M${x.start} ${y.place(b)}H${x.end}`, { x: x.start - 7, y: y.place(b) + 4, "text-anchor": "end" })),
    );
    svg.querySelector(".mark")?.setAttribute("d", `M${x.start} ${y.place(marked)}H${x.end}`);
    for (const { node, values } of visible) {
      const placed = values.map(([a, b]) => [x.place(a), y.place(b)]);
      node.querySelector("polyline").setAttribute("points", placed.join(" "));
      all("circle", node).forEach((dot, index) => ["cx", "cy"].forEach((key, axis) => dot.setAttribute(key, placed[index][axis])));
    }
  }

  const nearest = (things, distance) => things.reduce((a, b) => (distance(b) < distance(a) ? b : a));

  // Of the faint lines, only the one under the pointer is read.
  function read(left, top = -Infinity) {
    const points = visible.map((line) => [line, nearest(line.values, ([a]) => Math.abs(x.place(a) - left))]);
    const gap = ([, [, b]]) => Math.abs(y.place(b) - top);
    const under = points.length && nearest(points, gap);
    const chosen = points.filter((each) => !each[0].faint || (each === under && gap(each) < 10));
    cursor.replaceChildren(...chosen.map(([, [a, b]]) => shape("circle", { cx: x.place(a), cy: y.place(b), r: 5 })));
    const row = ([line, [a, b]]) => element("div", "", keyOf(line.arm), `${line.name}: `, element("b", "", plain(b)), ` at ${plain(Number(a.toPrecision(a < 100 ? 3 : 6)))}`);
    reading.replaceChildren(...chosen.map(row));
  }

  function point(event) {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    read(at.x, at.y);
  }

  for (const event of ["pointermove", "pointerdown"]) svg.addEventListener(event, point);
  for (const event of ["mouseleave", "blur"]) svg.addEventListener(event, () => [cursor, reading].forEach((node) => node.replaceChildren()));
  svg.addEventListener("keydown", (event) => {
    const next = { ArrowLeft: stop - 1, ArrowRight: stop + 1, Home: 0, End: stops.length - 1 }[event.key];
    if (next === undefined || !stops.length) return;
    event.preventDefault();
    stop = Math.max(0, Math.min(next, stops.length - 1));
    read(x.place(stops[stop]));
  });
  view.watchers.push(fit);
}

all("svg.chart").forEach(chart);
for (const button of all("[data-toggle]")) {
  const arm = button.dataset.toggle;
  view.watchers.push(() => (button.ariaPressed = String(!hiddenArms().includes(arm))));
  button.addEventListener("click", () => {
    const hidden = hiddenArms().includes(arm) ? hiddenArms().filter((each) => each !== arm) : [...hiddenArms(), arm];
    change(button.closest("section").id, "hide", hidden.join("."));
  });
}
