// Citations: the numbered list of sources, and the markers that link to them.

import { createElement, removeBidiControls, truncateText } from "./dom.js";
import { createLink } from "./inline-markdown.js";

const MAX_LABEL_LENGTH = 100;

/** Returns a link if `url` is HTTP or HTTPS, and otherwise `label` as text. */
export function createWebLink(url, label) {
  return /^https?:\/\//i.test(url) ? createLink(url, label) : createElement("span", {}, label);
}

/** Returns a list item with the source's title, and its host so that the label cannot mislead. */
export function createSourceItem(source) {
  const host = URL.canParse(source.url) && new URL(source.url).host;
  return createElement(
    "li",
    {},
    createWebLink(source.url, getSourceLabel(source)),
    host && createElement("span.note", {}, ` ${host}`),
  );
}

/** Numbers the sources of `citations` from 1, in the order of their first citation. */
export class SourceList {
  node = createElement("ol.sources", { ariaLabel: "Sources" });
  #numbers = new Map();

  constructor(citations) {
    for (const citation of citations) {
      if (this.#numbers.has(getSourceKey(citation))) continue;
      this.#numbers.set(getSourceKey(citation), this.#numbers.size + 1);
      this.node.append(createSourceItem(citation));
    }
  }

  createMarker(citation) {
    const link = createWebLink(citation.url, `[${this.#numbers.get(getSourceKey(citation))}]`);
    link.title = [getSourceLabel(citation), citation.citedText].filter(Boolean).join("\n");
    return createElement("sup.citation", {}, link);
  }
}

export const getSourceKey = ({ url, documentIndex, title }) => url || (documentIndex ?? title);

function getSourceLabel({ title, url, documentIndex }) {
  const defaultLabel = documentIndex >= 0 ? `Document ${documentIndex + 1}` : "Untitled source";
  return truncateText(removeBidiControls(title || url || defaultLabel), MAX_LABEL_LENGTH);
}
