// The inspector panel: a sidebar on wide screens, and an overlay on narrow ones.

import { createCopyButton, createElement, getElement } from "./dom.js";

const MAX_DISPLAY_LENGTH = 20_000;
const wideScreenQuery = matchMedia("(min-width: 960px)");
const tabs = [...getElement("tabs").elements];

export function setUpPanel(onTabChange) {
  setPanelOpen(wideScreenQuery.matches);
  wideScreenQuery.onchange = () => setPanelOpen(wideScreenQuery.matches);
  getElement("toggle-panel").onclick = () => setPanelOpen(getElement("panel").hidden);
  getElement("tabs").onchange = (event) => {
    showTab(event.target.value);
    onTabChange();
  };
}

export function showTab(name) {
  setPanelOpen(true);
  for (const tab of tabs) {
    tab.checked = tab.value === name;
    getElement(tab.value).hidden = !tab.checked;
  }
}

/**
 * `getCommands()` returns `{title, text}` for each lane. It is called only if the curl tab is
 * selected.
 */
export function renderCurlCommands(getCommands) {
  if (getElement("curl").hidden) return;
  const figures = getCommands().map(({ title, text }) => {
    const displayText =
      text.length > MAX_DISPLAY_LENGTH ? `${text.slice(0, MAX_DISPLAY_LENGTH)}…` : text;
    const caption = createElement(
      "figcaption",
      {},
      title,
      createCopyButton("Copy as curl", () => text),
    );
    return createElement("figure", {}, caption, createElement("pre", { tabIndex: 0 }, displayText));
  });
  getElement("curl").replaceChildren(...figures);
}

function setPanelOpen(isOpen) {
  getElement("panel").hidden = !isOpen;
  getElement("toggle-panel").ariaExpanded = String(isOpen);
  // Content under the overlay must not receive keyboard focus.
  document.querySelector("main").inert = isOpen && !wideScreenQuery.matches;
}
