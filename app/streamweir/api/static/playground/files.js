// Views of files. The content security policy allows no `data:` or `blob:` image, so an image is
// decoded to pixels and drawn on a canvas, where nothing in it can run.

import { createElement, removeBidiControls } from "./dom.js";
import { createWebLink } from "./sources.js";

const RASTER_TYPE_PATTERN = /^image\/(?:png|jpeg|gif|webp|avif|bmp)\b/i;
const MAX_CANVAS_PIXELS = 1600;
const sizeFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

/** `file` is an output `file` block or an input media block. Its `url` is never fetched. */
export function createFileCard({ mimeType, name, data, url, fileId }) {
  const label = removeBidiControls(name || mimeType);
  const caption = createElement("figcaption", {}, createElement("span.file-name", {}, label));
  const card = createElement("figure.file-card", {}, caption);
  if (!data) {
    caption.append(url ? createWebLink(url, removeBidiControls(url)) : (fileId ?? ""));
    return card;
  }
  const onclick = () => downloadFile(data, name ? label : `file.${getExtension(mimeType)}`);
  caption.append(
    createElement("span", {}, `${sizeFormat.format(Math.ceil((data.length * 0.75) / 1000))} kB`),
    createElement("button.text-button.small", { type: "button", onclick }, "Download"),
  );
  if (RASTER_TYPE_PATTERN.test(mimeType)) {
    drawImage(data, label).then(
      (canvas) => card.append(canvas),
      () => card.append(createElement("p.note", {}, "The image cannot be decoded.")),
    );
  }
  return card;
}

async function drawImage(data, label) {
  const bitmap = await createImageBitmap(decodeBase64(data));
  const scale = Math.min(1, MAX_CANVAS_PIXELS / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((size) => Math.ceil(size * scale));
  const canvas = createElement("canvas", { width, height, role: "img", ariaLabel: label });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return canvas;
}

function downloadFile(data, name) {
  const href = URL.createObjectURL(decodeBase64(data));
  createElement("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** The blob is untyped, so that the browser never opens it as HTML or SVG in this origin. */
function decodeBase64(data) {
  const text = atob(data);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Blob([bytes], { type: "application/octet-stream" });
}

const getExtension = (mimeType) => /\/(\w+)/.exec(mimeType.replace("/plain", "/txt"))?.[1] ?? "bin";
