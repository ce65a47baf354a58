"use strict";
// The page state, and the elements that depend on the slider stop.

const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const slider = document.querySelector("#slider");
const state = { stop: slider?.valueAsNumber ?? 0, tab: 0 };
const renderCallbacks = [];

function updateState(changes = {}) {
  Object.assign(state, changes);
  for (const render of renderCallbacks) render();
}

/** Decode `text` at the selected stop. It is a string, or maps the first stop of each run to its text. */
function getCurrentText(text) {
  if (typeof text === "string") return text;
  let stop = state.stop;
  while (!(stop in text)) stop--;
  return text[stop];
}

function bindDynamicText() {
  for (const node of queryAll("[data-text]")) {
    const text = JSON.parse(node.dataset.text);
    renderCallbacks.push(() => (node.textContent = getCurrentText(text)));
  }
  for (const node of queryAll("[data-path]")) {
    const path = JSON.parse(node.dataset.path);
    renderCallbacks.push(() => node.setAttribute("d", getCurrentText(path)));
  }
}
