// The files that are attached to the draft message.

import { createElement, getElement } from "./dom.js";

// Each item has a `name`, and its input `block` once `readPromise` has resolved.
let attachments = [];
let handleChange;

export function setUpAttachments(onChange) {
  handleChange = onChange;
  const input = getElement("file-input");
  getElement("attach").onclick = () => input.click();
  input.onchange = () => {
    addFiles(input.files);
    input.value = "";
  };
  getElement("prompt").onpaste = ({ clipboardData }) => {
    // A copy from an office program has both text and a picture of it.
    if (!clipboardData.getData("text/plain")) addFiles(clipboardData.files);
  };
  // By default, the browser would leave the page to open a dropped file.
  document.ondragover = document.ondrop = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop") addFiles(event.dataTransfer.files);
  };
}

export const getAttachments = () => attachments;

/** Whether a file is still being read, or cannot be read, which its attachment then shows. */
export const hasUnreadAttachments = () => attachments.some((item) => !item.block);

export function setAttachments(items) {
  attachments = items;
  getElement("attachments").replaceChildren(...items.map(createAttachmentChip));
  handleChange();
}

function addFiles(files) {
  const items = [...files].map((file) => {
    const item = { name: file.name };
    item.readPromise = readInputBlock(file)
      .then(
        (block) => (item.block = block),
        () => (item.errorText = file.size ? `Cannot read ${file.name}` : `${file.name} is empty`),
      )
      .then(() => setAttachments(attachments));
    return item;
  });
  setAttachments([...attachments, ...items]);
}

function createAttachmentChip(item) {
  const { name } = item;
  const onclick = () => {
    setAttachments(attachments.filter((other) => other !== item));
    getElement("attach").focus();
  };
  const properties = { type: "button", ariaLabel: `Remove ${name}`, onclick };
  return createElement(
    item.errorText ? "li.invalid" : "li",
    {},
    createElement("span.file-name", {}, item.errorText ?? name),
    createElement("button.text-button.small", properties, "✕"),
  );
}

async function readInputBlock(file) {
  if (!file.size) throw new RangeError("The gateway rejects a file with empty `data`.");
  const dataUrl = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  const mimeType = await detectMimeType(file);
  const type = /^(image|audio|video)\//.exec(mimeType)?.[1] ?? "document";
  return { type, mimeType, name: file.name, data: dataUrl.slice(dataUrl.indexOf(",") + 1) };
}

/** Browsers guess by extension: source code has no type, or a wrong one (`.ts` is a video). */
async function detectMimeType(file) {
  if (file.type === "application/pdf") return file.type;
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    if (!text.includes("\0")) return "text/plain";
  } catch {
    // The file is not UTF-8 text.
  }
  return file.type || "application/octet-stream";
}
