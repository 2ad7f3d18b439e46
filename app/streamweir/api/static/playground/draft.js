// The message that the user is writing: its text and attachments, which survive a reload.

import { getAttachments, setAttachments, setUpAttachments } from "./attachments.js";
import { getElement } from "./dom.js";
import { getOptionValues } from "./options.js";
import { StoredState } from "./stored-state.js";

const promptInput = getElement("prompt");
export const draftState = new StoredState("draft");

export async function setUpDraft(onChange) {
  const { text = "", blocks = [] } = (await draftState.load()) ?? {};
  promptInput.oninput = () => {
    promptInput.style.height = "auto";
    promptInput.style.height = `${promptInput.scrollHeight}px`;
    draftState.save({ text: promptInput.value, blocks: listAttachedBlocks() });
    onChange();
  };
  // The field accepts input before this module has loaded.
  const typedText = promptInput.value === text ? "" : promptInput.value;
  promptInput.value = text + typedText;
  setUpAttachments(promptInput.oninput);
  appendToDraft(blocks);
}

export const isDraftEmpty = () => !(promptInput.value.trim() || getAttachments().length);

/** Returns the draft as a message's `content`, without the files that have not been read. */
export function getDraftContent() {
  const text = promptInput.value;
  const citations = "documentCitations" in getOptionValues() || undefined;
  const blocks = listAttachedBlocks().map((block) =>
    block.type === "document" ? { ...block, citations } : block,
  );
  return blocks.length ? blocks.concat(text.trim() ? { type: "text", text } : []) : text;
}

export function clearDraft() {
  promptInput.value = "";
  setAttachments([]);
}

export function appendToDraft(content) {
  const blocks = typeof content === "string" ? [{ text: content }] : content;
  const texts = [promptInput.value, ...blocks.map((block) => block.text)];
  promptInput.value = texts.filter(Boolean).join("\n\n");
  const files = blocks.filter((block) => block.mimeType);
  setAttachments([...getAttachments(), ...files.map((block) => ({ name: block.name, block }))]);
}

const listAttachedBlocks = () => getAttachments().flatMap((item) => item.block ?? []);
