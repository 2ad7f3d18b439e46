// Updates the DOM in place, so that a refresh keeps the focus, the text selection, open `details`
// elements and a screen reader's position. The only event handler that it updates is `onclick`.

/** Makes `node` match only the node of the next render that has the same `key`. */
export function setPatchKey(key, node) {
  node.dataset.patchKey = key;
  return node;
}

/** Makes the children of `parent` equal to `nodes`. */
export function patchChildren(parent, nodes) {
  const previousNodes = [...parent.childNodes];
  const unmatchedNodes = new Map(previousNodes.map((node, index) => [getKey(node, index), node]));
  const children = nodes.map((node, index) => {
    const key = getKey(node, index);
    const previousNode = unmatchedNodes.get(key);
    unmatchedNodes.delete(key);
    return previousNode ? patchNode(previousNode, node) : node;
  });
  const keptNodes = new Set(children);
  for (const node of previousNodes) if (!keptNodes.has(node)) node.remove();
  let nextNode = parent.firstChild;
  for (const child of children) {
    if (child === nextNode) nextNode = child.nextSibling;
    else parent.insertBefore(child, nextNode);
  }
}

const getKey = (node, index) => `${node.nodeName}:${node.dataset?.patchKey ?? `#${index}`}`;

function patchNode(node, source) {
  if (node instanceof Text) {
    if (node.data !== source.data) node.data = source.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !source.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) {
    if (node.getAttribute(name) === value) continue;
    // The content security policy forbids setting the `style` attribute, but not the CSSOM.
    if (name === "style") node.style.cssText = value;
    else node.setAttribute(name, value);
  }
  node.onclick = source.onclick;
  patchChildren(node, [...source.childNodes]);
  return node;
}
