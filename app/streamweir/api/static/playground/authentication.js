// The authenticated client, and the dialog that prompts for an API key.

import { Client } from "../streamweir.js";
import { getElement } from "./dom.js";
import { createErrorEntry, renderError } from "./errors.js";
import { setModelSuggestions } from "./models.js";
import { loadStoredValue, storeValue } from "./storage.js";

const dialog = getElement("key");
const form = dialog.querySelector("form");
const errorMessage = dialog.querySelector(".error-message");

export const authentication = { key: undefined, client: undefined };

export function showKeyDialog() {
  getElement("change-key").hidden = false;
  errorMessage.textContent = "";
  if (!dialog.open) dialog.showModal();
}

export function setUpAuthentication(onChange) {
  setApiKey(loadStoredValue("key"));
  authentication.client
    .models()
    .then(setModelSuggestions, (error) => error.status === 401 && showKeyDialog());
  getElement("change-key").onclick = showKeyDialog;
  form.elements.cancel.onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    const apiKey = form.elements.key.value;
    try {
      setModelSuggestions(await new Client({ apiKey }).models());
    } catch (error) {
      errorMessage.replaceChildren(...renderError(createErrorEntry(error)));
      return;
    }
    storeValue("key", apiKey);
    setApiKey(apiKey);
    form.reset();
    dialog.close();
    onChange();
  };
}

function setApiKey(apiKey) {
  Object.assign(authentication, { key: apiKey, client: new Client({ apiKey }) });
  getElement("change-key").hidden = !apiKey;
}
