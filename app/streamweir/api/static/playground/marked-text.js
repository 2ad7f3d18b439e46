// Renders text with markers for its citations and joins. The markers are inserted into the rendered
// nodes, because characters inserted into the source could change how its Markdown is parsed.

import { createElement } from "./dom.js";
import { Markdown } from "./markdown.js";

/**
 * Splits `text` into strings and marker nodes. Each marker's `offset` counts code points. A marker
 * replaces the text before it if that is its own label, as with Perplexity's `[5]`.
 */
export function splitAtMarkers(text, markers) {
  const codePoints = Array.from(text);
  const parts = [];
  let start = 0;
  for (const { offset, node } of markers.toSorted((a, b) => a.offset - b.offset)) {
    const part = codePoints.slice(start, offset).join("");
    const label = node.textContent;
    parts.push(label && part.endsWith(label) ? part.slice(0, -label.length) : part, node);
    start = offset;
  }
  return [...parts, codePoints.slice(start).join("")];
}

/** `parts` are Markdown strings and marker nodes. */
export function renderMarkedText(parts) {
  const root = createElement("div.markdown");
  const markdown = new Markdown(root);
  const markers = [];
  for (const part of parts) {
    if (typeof part === "string") markdown.append(part);
    else markers.push({ node: part, offset: markdown.trimmedLength });
  }
  markdown.end();
  insertMarkers(root, markers);
  return root;
}

/** Each `offset` is an index into `root.textContent`, and they are in ascending order. */
function insertMarkers(root, markers) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  let textNode = walker.nextNode();
  let start = 0;
  const insertions = markers.map(({ node, offset }) => {
    while (textNode && start + textNode.length < offset) {
      start += textNode.length;
      textNode = walker.nextNode();
    }
    return { node, textNode, index: offset - start };
  });
  root.append(...insertions.filter(({ textNode }) => !textNode).map(({ node }) => node));
  // From the end, so that a split does not move the earlier positions.
  for (const { node, textNode, index } of insertions.reverse()) {
    if (!textNode) continue;
    // A marker inside a code block would be copied with the code.
    const { parentElement } = textNode;
    const container = parentElement.closest("figure") ?? parentElement.closest("a");
    if (!container) textNode.splitText(index);
    (container ?? textNode).after(node);
  }
}
