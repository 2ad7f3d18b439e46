// Playground entry point: sets up the lanes and the composer, and stores their state for a reload.

import { getAttachments, hasUnreadAttachments } from "./attachments.js";
import { authentication, setUpAuthentication, showKeyDialog } from "./authentication.js";
import { buildCurlCommand } from "./curl.js";
import { createElement, getElement } from "./dom.js";
import {
  appendToDraft,
  clearDraft,
  draftState,
  getDraftContent,
  isDraftEmpty,
  setUpDraft,
} from "./draft.js";
import { EventLog } from "./event-log.js";
import { EXAMPLES } from "./examples.js";
import { renderCurlCommands, setUpPanel, showTab } from "./inspector.js";
import { Lane } from "./lane.js";
import { DEFAULT_MODEL } from "./models.js";
import { getOptionValues, getSettings, setOptionValues } from "./options.js";
import { deleteExpiredStrings } from "./overflow-store.js";
import { StoredState } from "./stored-state.js";

const promptInput = getElement("prompt");
const pageState = new StoredState("page");
let lanes = [];

const page = {
  get client() {
    return authentication.client;
  },
  log: new EventLog(getElement("events"), (lane) =>
    lanes.length > 1 ? "AB".charAt(lanes.indexOf(lane)) : "",
  ),
  getSettings: getValidatedSettings,
  onChange: refreshPage,
  onUnauthorized: showKeyDialog,
  saveState,
  restoreFocus,
  appendToDraft,
};

function saveState() {
  pageState.save({ options: getOptionValues(), chats: lanes.map((lane) => lane.getState()) });
}

/** Call this after an action that can remove or disable the focused control. */
function restoreFocus() {
  const { activeElement } = document;
  if (activeElement !== document.body && activeElement.checkVisibility() && !activeElement.disabled)
    return;
  // On a touch screen, focusing the field would cover the answer with the keyboard.
  const isTouchScreen = matchMedia("(pointer: coarse)").matches;
  (isTouchScreen ? document.querySelector(".transcript") : promptInput).focus();
}

function getValidatedSettings() {
  const requestFields = getSettings();
  if (requestFields) return requestFields;
  showTab("options");
  getElement("options").reportValidity();
}

function createLane(chat) {
  const compareButton = createElement(
    "button.text-button.compare",
    { onclick: addLane },
    "+ Compare",
  );
  const removeButton = createElement(
    "button.text-button.remove",
    { ariaLabel: "Remove this model" },
    "✕",
  );
  const lane = new Lane(page, chat, createElement("span", {}, compareButton, removeButton));
  removeButton.onclick = () => {
    setLanes(lanes.filter((other) => other !== lane));
    promptInput.focus();
  };
  return lane;
}

/** Adds a second lane with a copy of the first lane's conversation. */
function addLane() {
  const [{ entries, streamIndex }] = lanes.map((lane) => lane.chat);
  setLanes([...lanes, createLane({ model: DEFAULT_MODEL, entries: [...entries], streamIndex })]);
  lanes[1].node.querySelector("input").focus();
}

function setLanes(nextLanes) {
  for (const lane of lanes.filter((candidate) => !nextLanes.includes(candidate))) {
    lane.stop();
    lane.node.remove();
  }
  getElement("lanes").append(
    ...nextLanes.filter((candidate) => !lanes.includes(candidate)).map((lane) => lane.node),
  );
  lanes = nextLanes;
  refreshPage();
}

function resetConversations(models) {
  page.log.clear();
  setLanes(models.map((model) => createLane({ model, entries: [] })));
}

const canSend = (lane) => !lane.isBusy || lane.chat.live?.mode === "session";

function refreshPage() {
  const isBusy = lanes.some((lane) => lane.isBusy);
  const hadFocus = document.activeElement.matches("#stop, #drop, #send, #examples *");
  getElement("stop").hidden = getElement("drop").hidden = !isBusy;
  // Send keeps its position, so that the second click of a double click cannot reach Stop.
  getElement("send").disabled = !lanes.every(canSend);
  getElement("send").textContent = isBusy && lanes.every(canSend) ? "Steer" : "Send";
  getElement("composer").classList.toggle("busy", isBusy);
  getElement("welcome").hidden = !lanes.every((lane) => lane.isEmpty);
  if (hadFocus) restoreFocus();
  const { mode, ...requestFields } = getSettings() ?? {};
  getElement("options-tab").classList.toggle(
    "has-values",
    Object.values(requestFields).some((value) => value !== undefined),
  );
  refreshCommands();
  saveState();
}

function refreshCommands() {
  renderCurlCommands(() => {
    const requestFields = getSettings();
    const getCommandText = (chat) =>
      requestFields
        ? buildCurlCommand(chat, requestFields, getDraftContent(), authentication.key)
        : "# One of the options is not valid.";
    return lanes.map(({ chat }) => ({ title: chat.model, text: getCommandText(chat) }));
  });
}

async function sendDraft() {
  if (hasUnreadAttachments()) await Promise.all(getAttachments().map((item) => item.readPromise));
  if (hasUnreadAttachments())
    return document.querySelector("#attachments .invalid button")?.focus();
  if (isDraftEmpty()) return;
  if (!(lanes.every(canSend) && getValidatedSettings())) return;
  const content = getDraftContent();
  clearDraft();
  sendMessage(content);
}

/** A refused message returns to an empty draft. Otherwise it stays in its lane's outbox. */
async function sendMessage(content) {
  const targetLanes = lanes;
  const items = await Promise.all(targetLanes.map((lane) => lane.submitMessage(content)));
  if (items.some(({ state }) => state !== "unsent")) {
    for (const item of items) item.isCompared = items.length > 1;
  } else if (isDraftEmpty() && targetLanes === lanes) {
    appendToDraft(content);
    for (const [index, lane] of lanes.entries()) lane.removeOutboxItem(items[index]);
  }
  for (const [index, lane] of targetLanes.entries()) {
    if (items[index].state === "unsent") lane.refresh();
  }
}

function createExampleButton({
  title,
  description,
  model,
  prompt: text,
  mode = "stream",
  options,
}) {
  const onclick = () => {
    // Do not overwrite text that the user has entered.
    const { tools, pattern, reminder } = getOptionValues();
    const typedValues = Object.entries({ tools, pattern, reminder }).filter(([, value]) => value);
    setOptionValues({ mode, ...options, ...Object.fromEntries(typedValues) });
    resetConversations([model]);
    sendMessage(text);
  };
  return createElement(
    "button",
    { onclick },
    createElement("b", {}, title),
    createElement("span", {}, description),
  );
}

const stopAllLanes = () => lanes.forEach((lane) => lane.stop());

// The handlers are set afterwards, so that none can overwrite the stored state before it is loaded.
const storedState = (await pageState.load()) ?? {
  options: {},
  chats: [{ model: DEFAULT_MODEL, entries: [] }],
};
await setUpDraft(refreshCommands);
setUpAuthentication(refreshPage);
setUpPanel(refreshCommands);
setOptionValues(storedState.options);
setLanes(storedState.chats.map(createLane));
for (const lane of lanes) lane.resume();
deleteExpiredStrings().catch(() => {});

getElement("composer").onsubmit = (event) => {
  event.preventDefault();
  sendDraft();
};
promptInput.onkeydown = (event) => {
  if (event.key === "Escape") stopAllLanes();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  sendDraft();
};
getElement("stop").onclick = stopAllLanes;
getElement("drop").onclick = () => lanes.forEach((lane) => lane.dropConnection());
getElement("restart").onclick = () => {
  resetConversations(lanes.map(({ chat }) => chat.model));
  promptInput.focus();
};
getElement("mode").onchange = getElement("options").oninput = refreshPage;
getElement("options").onsubmit = (event) => event.preventDefault();
getElement("examples").append(...EXAMPLES.map(createExampleButton));

// Deltas are too frequent to store, so a partial answer is stored when the page may be unloaded.
document.onvisibilitychange = window.onpagehide = saveState;
window.onbeforeunload = (event) => {
  saveState();
  if (!(pageState.isSaved && draftState.isSaved)) event.preventDefault();
};
