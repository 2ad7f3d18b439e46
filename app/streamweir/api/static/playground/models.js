// The model picker. It accepts any model id, and suggests those that the gateway lists.

import { createElement, getElement } from "./dom.js";

// A scripted, free model, so that no cost is incurred until the user selects another.
export const DEFAULT_MODEL = "demo/echo";

let modelIds = [];

export function setModelSuggestions(models) {
  modelIds = models.map(({ id }) => id);
  for (const list of document.querySelectorAll("#models, .model-picker select")) fillList(list);
}

function fillList(list) {
  list.replaceChildren(...modelIds.map((id) => new Option(id, id)));
  list.selectedIndex = -1;
}

export function createModelPicker(chat, onChange) {
  const input = createElement("input", {
    value: chat.model,
    spellcheck: false,
    autocapitalize: "off",
  });
  input.setAttribute("list", "models");
  // Browsers filter a datalist by the input's value, so a separate control lists every model.
  const select = createElement("select", { ariaLabel: "Choose from the list" });
  fillList(select);
  const setModel = (id) => {
    chat.model = id;
    onChange();
  };
  input.onfocus = () => {
    input.placeholder = chat.model;
    input.select();
  };
  input.onblur = () => (input.value = chat.model);
  input.oninput = () => setModel(input.value.trim() || input.placeholder);
  input.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    getElement("prompt").focus();
  };
  select.onfocus = () => (select.value = chat.model);
  select.onchange = () => setModel((input.value = select.value));
  const label = createElement("label", {}, createElement("span", {}, "Model"), input);
  return createElement("div.model-picker", {}, label, createElement("span", {}, select));
}
