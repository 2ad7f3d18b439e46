// Incremental Markdown renderer. Each complete line is rendered once. Only the trailing partial
// line is re-rendered on each append, and line length is bounded, so the total work is linear.

import { createCopyButton, createElement } from "./dom.js";
import { renderInline } from "./inline-markdown.js";

const MAX_LINE_LENGTH = 4000;
const MAX_NESTING_DEPTH = 12;
const MAX_TABLE_COLUMNS = 64;
// Each change makes the browser lay out a whole table, list or text run, so long ones are split
// into several elements.
const MAX_LINES_PER_ELEMENT = 200;
// Each frame also visits every block, so those of a long text are put in groups of about this many
// characters. The stylesheet lets the browser skip the groups that are off screen.
const GROUP_LENGTH = 8000;

const QUOTE_PATTERN = /^ {0,3}> ?/;
const LIST_ITEM_PATTERN = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const THEMATIC_BREAK_PATTERN = /^([-*_])(?: *\1){2,}$/;
const FENCE_PATTERN = /^( *)(`{3,}(?![^`]*`)|~{3,}) *(\S*)/;
const HEADING_PATTERN = /^ {0,3}(#{1,6}) (.*)/s;
const ALIGNMENT_PATTERN = /^:?-+:?$/;

export class Markdown {
  #root;
  #partialLine = "";
  // Parser state: the open quotes and list items (`containers`), and the block that the next line
  // may continue (`leaf`). It is replaced, never mutated, so that a preview can be rolled back.
  #state = { containers: [], leaf: undefined, isSplit: false };
  #preview;
  // The length of `root.textContent`, with and without its trailing whitespace.
  #lengths = { total: 0, trimmed: 0 };
  // The parent of new top-level blocks, and the text length at which it began.
  #group;
  #groupOffset = 0;

  constructor(root) {
    this.#root = this.#group = root;
  }

  /** Equals `root.textContent.trimEnd().length`, which would take time linear in the text. */
  get trimmedLength() {
    return this.#lengths.trimmed;
  }

  append(text) {
    this.#rollBackPreview();
    const lines = (this.#partialLine + text).split("\n").map((line) => line.replaceAll("\r", ""));
    const lastLine = lines.pop();
    for (const line of lines) this.#renderLine(this.#splitLongLine(line));
    this.#partialLine = this.#splitLongLine(lastLine);
    this.#preview = { state: this.#state, lengths: this.#lengths, nodes: [] };
    if (this.#partialLine) this.#renderLine(this.#partialLine);
  }

  end() {
    this.#rollBackPreview();
    if (this.#partialLine) this.#renderLine(this.#partialLine);
    this.#partialLine = "";
  }

  #rollBackPreview() {
    if (!this.#preview) return;
    for (const node of this.#preview.nodes) node.remove();
    this.#state = this.#preview.state;
    this.#lengths = this.#preview.lengths;
    this.#preview = undefined;
  }

  /**
   * Renders segments of `line` until at most `MAX_LINE_LENGTH` remains, and returns the remainder.
   */
  #splitLongLine(line) {
    while (line.length > MAX_LINE_LENGTH) {
      const wordStartIndex = line.lastIndexOf(" ", MAX_LINE_LENGTH - 1) + 1;
      const splitsSurrogatePair = line.codePointAt(MAX_LINE_LENGTH - 1) > 0xffff;
      const splitIndex =
        wordStartIndex > MAX_LINE_LENGTH / 2
          ? wordStartIndex
          : MAX_LINE_LENGTH - splitsSurrogatePair;
      this.#renderLine(line.slice(0, splitIndex), true);
      line = line.slice(splitIndex);
    }
    return line;
  }

  #appendNode(parent, node) {
    const isGroupFull = this.#lengths.total - this.#groupOffset > GROUP_LENGTH;
    if (parent === this.#group && isGroupFull && !this.#preview) {
      parent = this.#group = this.#root.appendChild(createElement("div.block-group"));
      this.#groupOffset = this.#lengths.total;
    }
    this.#preview?.nodes.push(node);
    const [text, { total, trimmed }] = [node.textContent, this.#lengths];
    const trimmedLength = text.trimEnd().length;
    this.#lengths = {
      total: total + text.length,
      trimmed: trimmedLength ? total + trimmedLength : trimmed,
    };
    return parent.appendChild(node);
  }

  #createInlineElement(selector, text) {
    return createElement(
      selector,
      { dir: "auto" },
      renderInline(text, { isPartial: !!this.#preview }),
    );
  }

  #renderLine(line, isSplit = false) {
    const previousState = this.#state;
    let { containers, remaining } = previousState.isSplit
      ? { ...previousState, remaining: line }
      : matchOpenContainers(previousState, line);
    let leaf =
      containers.length === previousState.containers.length ? previousState.leaf : undefined;
    if (leaf?.fence) {
      leaf = this.#renderCodeLine(leaf, remaining, isSplit);
    } else {
      const depth = containers.length;
      if (!previousState.isSplit) {
        ({ containers, remaining } = this.#openContainers(containers, remaining));
      }
      if (containers.length > depth) leaf = undefined;
      leaf = this.#renderLeaf(containers.at(-1)?.node ?? this.#group, leaf, remaining);
    }
    this.#state = { containers, leaf, isSplit };
  }

  #openContainers(matchedContainers, remaining) {
    const containers = [...matchedContainers];
    while (
      containers.length < MAX_NESTING_DEPTH &&
      !THEMATIC_BREAK_PATTERN.test(remaining.trim())
    ) {
      const parent = containers.at(-1)?.node ?? this.#group;
      const [marker, indent, number] =
        QUOTE_PATTERN.exec(remaining) ?? LIST_ITEM_PATTERN.exec(remaining) ?? [];
      if (!marker) break;
      if (indent === undefined) {
        containers.push({ node: this.#appendNode(parent, createElement("blockquote")) });
      } else {
        const [tag, start] = number ? ["ol", { start: Number(number) }] : ["ul"];
        const lastChild = parent.lastChild;
        const continuesList =
          lastChild?.localName === tag && lastChild.childElementCount < MAX_LINES_PER_ELEMENT;
        const list = continuesList
          ? lastChild
          : this.#appendNode(parent, createElement(tag, start));
        const node = this.#appendNode(list, createElement("li"));
        containers.push({ node, minIndent: indent.length + 2, markerWidth: marker.length });
      }
      remaining = remaining.slice(marker.length);
    }
    return { containers, remaining };
  }

  /** Renders the content of a line, and returns the leaf block that remains open, if any. */
  #renderLeaf(parent, leaf, remaining) {
    const text = remaining.trim();
    const fence = FENCE_PATTERN.exec(remaining);
    const heading = HEADING_PATTERN.exec(remaining);
    if (fence) return this.#openCodeBlock(parent, fence);
    const isRow = text.startsWith("|") && text.split("|").length <= MAX_TABLE_COLUMNS + 2;
    if (isRow) return this.#renderTableRow(parent, leaf, text);
    // The page itself uses h1 and h2, so Markdown headings start at h3.
    if (heading) {
      this.#appendNode(
        parent,
        this.#createInlineElement(`h${Math.min(heading[1].length + 2, 6)}`, heading[2]),
      );
    } else if (THEMATIC_BREAK_PATTERN.test(text)) this.#appendNode(parent, createElement("hr"));
    else if (text) {
      const paragraph = leaf?.paragraph ?? this.#appendNode(parent, createElement("p"));
      this.#appendNode(paragraph, this.#createInlineElement("span", remaining));
      return { paragraph };
    }
  }

  #openCodeBlock(parent, [, indent, fence, language]) {
    const code = createElement("code");
    const caption = createElement(
      "figcaption",
      {},
      language,
      createCopyButton("Copy", () => code.textContent),
    );
    this.#appendNode(
      parent,
      createElement("figure", {}, caption, createElement("pre", { tabIndex: 0 }, code)),
    );
    return { fence, indent: indent.length, code, lineCount: 0 };
  }

  #renderCodeLine(leaf, remaining, isSplit) {
    const text = remaining.trim();
    const wasSplit = this.#state.isSplit;
    if (!wasSplit && text.startsWith(leaf.fence) && /^(?:`+|~+)$/.test(text)) return undefined;
    const startsSegment = wasSplit || leaf.lineCount % MAX_LINES_PER_ELEMENT === 0;
    const segment = startsSegment
      ? this.#appendNode(leaf.code, createElement("span"))
      : leaf.code.lastChild;
    const line = wasSplit ? remaining : removeIndent(remaining, leaf.indent);
    this.#appendNode(segment, new Text(isSplit ? line : `${line}\n`));
    return { ...leaf, lineCount: leaf.lineCount + 1 };
  }

  #renderTableRow(parent, leaf, text) {
    const cells = text
      .split(/(?<!\\)\|/)
      .slice(1)
      .map((cell) => cell.trim().replaceAll("\\|", "|"));
    if (!cells.at(-1)) cells.pop();
    const { rowCount = 0, alignments = [] } = leaf ?? {};
    if (rowCount === 1 && cells.every((cell) => ALIGNMENT_PATTERN.test(cell))) {
      const alignedLeaf = { ...leaf, rowCount: 2, alignments: cells.map(parseAlignment) };
      // A partial line may still become a data row, and a rollback does not restore styles.
      if (!this.#preview) alignCells(leaf.table.firstChild, alignedLeaf.alignments);
      return alignedLeaf;
    }
    const table = rowCount % MAX_LINES_PER_ELEMENT ? leaf.table : createElement("table");
    if (!table.parentNode) {
      this.#appendNode(parent, createElement("div.scroll-container", {}, table));
    }
    const row = createElement(
      "tr",
      {},
      ...cells.map((cell) => this.#createInlineElement(rowCount ? "td" : "th", cell)),
    );
    alignCells(this.#appendNode(table, row), alignments);
    return { table, rowCount: rowCount + 1, alignments };
  }
}

/** Returns the open containers that `line` continues, and the line without their prefixes. */
function matchOpenContainers({ containers, leaf }, line) {
  // Leading tabs are list indentation, except in a code block, where they are content.
  let remaining = leaf?.fence ? line : line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));
  const consumePrefix = ({ minIndent, markerWidth }) => {
    const indent = remaining.search(/\S/);
    const isInside = markerWidth
      ? indent < 0 || indent >= minIndent
      : QUOTE_PATTERN.test(remaining);
    if (isInside) {
      remaining = markerWidth
        ? removeIndent(remaining, markerWidth)
        : remaining.replace(QUOTE_PATTERN, "");
    }
    return isInside;
  };
  let depth = 0;
  while (depth < containers.length && consumePrefix(containers[depth])) depth++;
  return { containers: containers.slice(0, depth), remaining };
}

function removeIndent(line, maxWidth) {
  return line.slice(Math.min(maxWidth, line.search(/[^ ]|$/)));
}

function parseAlignment(cell) {
  if (!cell.endsWith(":")) return "";
  return cell.startsWith(":") ? "center" : "right";
}

function alignCells(row, alignments) {
  [...row.cells].forEach(
    (cell, columnIndex) => (cell.style.textAlign = alignments[columnIndex] ?? ""),
  );
}
