// The options form, and its conversion to request fields.

import { getElement } from "./dom.js";

const form = getElement("options");
const fields = form.elements;
const PROVIDER_TOOL_TYPES = ["webSearch", "webFetch", "codeExecution", "imageGeneration"];

export function getOptionValues() {
  return Object.fromEntries(new FormData(form));
}

export function setOptionValues(values) {
  for (const [name, value] of Object.entries(values)) {
    if (fields[name]?.type === "checkbox") fields[name].checked = Boolean(value);
    else if (fields[name]) fields[name].value = value;
  }
}

/** Returns `mode` and the request fields, or undefined if the form is invalid. */
export function getSettings() {
  const values = getOptionValues();
  const tools = parseTools(values.tools);
  if (!form.checkValidity()) return undefined;
  const parseNumber = (text) => (text === "" ? undefined : Number(text));
  const omitIfEmpty = (items) => (items.length ? items : undefined);
  const { mode, pattern, action } = values;
  const reminder = values.reminder.trim() || "Write that again, in another way.";
  return {
    mode,
    systemPrompt: values.systemPrompt.trim() || undefined,
    reasoning: values.reasoning || undefined,
    maxTokens: parseNumber(values.maxTokens),
    temperature: parseNumber(values.temperature),
    tools,
    providerTools: omitIfEmpty(
      PROVIDER_TOOL_TYPES.filter((type) => values[type]).map((type) => ({ type })),
    ),
    fallbacks: omitIfEmpty(values.fallbacks.split(/[\s,]+/).filter(Boolean)),
    recovery: values.recovery || undefined,
    hedgeAfterMs: parseNumber(values.hedgeAfterMs),
    rules:
      mode === "session" && pattern
        ? [{ name: "playground", pattern, reminder, action, repeat: parseNumber(values.repeat) }]
        : undefined,
  };
}

function parseTools(text) {
  fields.tools.setCustomValidity("");
  try {
    return text.trim() ? [JSON.parse(text)].flat() : undefined;
  } catch (error) {
    fields.tools.setCustomValidity(`This is not JSON. ${error.message}`);
  }
}
