"use strict";
// The state of the page lives in its address, as #section?key=value, so that Back and a sent link restore it.
const view = { section: "", state: new URLSearchParams(), watchers: [] };
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// Every string reaches the page through append(), which makes a text node of it and never parses it.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child !== null));
  return node;
}

const keyOf = (arm) => document.querySelector(`[data-toggle="${arm}"] .key`)?.cloneNode(true) ?? null;
const address = (section) => `#${section}${String(view.state) && `?${view.state}`}`;
const links = all("nav a").map((link) => [link, link.hash.slice(1)]);

function show() {
  for (const [link, section] of links) link.href = address(section || view.section);
  for (const watcher of view.watchers) watcher();
}

function change(section, key, value) {
  if (value) view.state.set(key, value);
  else view.state.delete(key);
  view.section = section;
  history.replaceState(null, "", address(section));
  show();
}

function readAddress() {
  const [section, ...query] = location.hash.slice(1).split("?");
  Object.assign(view, { section, state: new URLSearchParams(query.join("?")) });
  show();
  document.getElementById(section)?.scrollIntoView();
}

addEventListener("DOMContentLoaded", readAddress);
addEventListener("hashchange", readAddress);
addEventListener("pageshow", show);

function copyOnClick(button, text) {
  const label = button.textContent;
  button.addEventListener("click", async () => {
    button.textContent = await Promise.resolve(navigator.clipboard)
      .then((clipboard) => clipboard.writeText(text()))
      .then(() => "Copied", () => "Copy it by hand");
    setTimeout(() => (button.textContent = label), 2000);
  });
}

copyOnClick(document.getElementById("link"), () => location.href);
copyOnClick(document.getElementById("copy"), () => document.querySelector("#recipe pre").textContent);
