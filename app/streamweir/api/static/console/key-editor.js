// The dialog that creates a key, edits one, or shows one from the configuration.

import { announceToScreenReader, getElement } from "../playground/dom.js";
import { fetchAdminJson, hasAdminKey } from "./admin-client.js";
import { openFormDialog, showSecret } from "./dialogs.js";
import { fromLocalInputValue, toLocalInputValue } from "./format.js";

const NUMBER_SETTINGS = ["usdPerDay", "usdPerMonth", "requestsPerMinute", "concurrentStreams"];
const LIST_SETTINGS = ["models", "mcpServers"];
const BOOLEAN_SETTINGS = ["allowProviderState", "metricsByKey"];

const dialog = getElement("key-editor");
const fields = dialog.querySelector("form").elements;

// The key that the form was filled from, as JSON, and the settings that the form then had.
let editedKeyJson, initialSettings;

export const buildKeyPath = (name) => `keys/${encodeURIComponent(name)}`;

/** Without `key`, the dialog creates one. */
export function openKeyEditor(key) {
  const keyJson = JSON.stringify(key ?? {});
  // Escape leaves `returnValue` empty, and keeps the draft. "Cancel" discards it.
  if (keyJson !== editedKeyJson || dialog.returnValue) fillForm(key ?? {});
  editedKeyJson = keyJson;

  const isReadOnly = key?.source === "config";
  getElement("key-editor-title").textContent = key
    ? `${isReadOnly ? "Key" : "Edit"} ${key.name}`
    : "New key";
  getElement("key-editor-hint").textContent = isReadOnly
    ? "This key is defined in the TOML file or the environment. Change it there."
    : "An empty field sets no limit. Budgets follow the UTC calendar.";
  getElement("first-key-warning").hidden = hasAdminKey();
  fields.settings.disabled = fields.save.hidden = isReadOnly;
  fields.keyName.disabled = fields.keyName.parentElement.hidden = Boolean(key);
  fields.save.textContent = key ? "Save" : "Create key";
  fields.cancel.textContent = isReadOnly ? "Close" : "Cancel";

  if (key) {
    const updateKey = () =>
      fetchAdminJson(buildKeyPath(key.name), { method: "PATCH", body: readChangedSettings() });
    openFormDialog(dialog, updateKey, () =>
      announceToScreenReader(`The key ${key.name} is saved.`),
    );
  } else {
    const createKey = () =>
      fetchAdminJson("keys", {
        method: "POST",
        body: { name: fields.keyName.value.trim(), ...readChangedSettings() },
      });
    openFormDialog(dialog, createKey, showSecret);
  }
}

function fillForm(key) {
  fields.keyName.value = "";
  fields.expiresAt.value = toLocalInputValue(key.expiresAt);
  for (const name of NUMBER_SETTINGS) fields[name].value = key[name] ?? "";
  for (const name of LIST_SETTINGS) fields[name].value = key[name]?.join("\n") ?? "";
  for (const name of BOOLEAN_SETTINGS) fields[name].checked = key[name] ?? false;
  for (const input of fields.providerTools)
    input.checked = key.providerTools?.includes(input.value) ?? true;
  fields.models.placeholder = key.models?.length === 0 ? "No models" : "All models";
  initialSettings = readSettings();
}

/** Null restores a setting's default. */
function readSettings() {
  const settings = { expiresAt: fromLocalInputValue(fields.expiresAt.value) };
  for (const name of NUMBER_SETTINGS)
    settings[name] = fields[name].value ? fields[name].valueAsNumber : null;
  for (const name of LIST_SETTINGS) {
    const lines = fields[name].value
      .split("\n")
      .map((line) => line.trim())
      .filter(Boolean);
    settings[name] = lines.length ? lines : null;
  }
  for (const name of BOOLEAN_SETTINGS) settings[name] = fields[name].checked;
  const tools = [...fields.providerTools]
    .filter((input) => input.checked)
    .map((input) => input.value);
  settings.providerTools = tools.length < fields.providerTools.length ? tools : null;
  return settings;
}

/**
 * Omits untouched settings, so that saving neither undoes another operator's change nor alters a
 * value that the form cannot represent, such as an expiry's seconds or an empty list of models.
 */
function readChangedSettings() {
  const isChanged = ([name, value]) =>
    JSON.stringify(value) !== JSON.stringify(initialSettings[name]);
  return Object.fromEntries(Object.entries(readSettings()).filter(isChanged));
}
