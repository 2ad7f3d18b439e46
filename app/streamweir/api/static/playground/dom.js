// DOM helpers. Elements are built from nodes, never from HTML strings, so text cannot inject
// markup.

export const getElement = (id) => document.getElementById(id);

/** Example: `createElement("p.note", { title }, "text", node)`. Falsy children are omitted. */
export function createElement(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  if (classes.length) node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

export const truncateText = (text, maxLength) =>
  text.length > maxLength ? `${text.slice(0, maxLength)}…` : text;

/** These characters can reverse the text that follows, to disguise a host or a file extension. */
export const removeBidiControls = (text) => text.replace(/\p{Bidi_Control}/gu, "");

export function createCopyButton(label, getText) {
  const button = createElement("button.text-button.small", { type: "button" }, label);
  button.onclick = async () => {
    button.textContent = await copyToClipboard(getText()).then(
      () => "Copied",
      () => "Not allowed to copy",
    );
    setTimeout(() => (button.textContent = label), 1500);
  };
  return button;
}

async function copyToClipboard(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // The Clipboard API is unavailable on insecure (plain HTTP) origins.
  const focusedElement = document.activeElement;
  // Elements outside a modal dialog are inert, and cannot be selected.
  const textarea = (document.querySelector("dialog:modal") ?? document.body).appendChild(
    createElement("textarea.visually-hidden", { value: text }),
  );
  textarea.select();
  document.execCommand("copy");
  textarea.remove();
  focusedElement.focus();
}

/**
 * Returns a function that schedules `callback` for the next frame. Repeated calls are coalesced.
 */
export function throttleToAnimationFrame(callback) {
  let isScheduled = false;
  return () => {
    if (isScheduled) return;
    isScheduled = true;
    requestAnimationFrame(() => {
      isScheduled = false;
      callback();
    });
  };
}

/**
 * Scrolls to the end as `content` grows, unless the user has scrolled up. Returns a function that
 * scrolls to the end and re-enables this.
 */
export function enableAutoScroll(scrollContainer, content) {
  let isAutoScrolling = true;
  let previousScrollTop = 0;
  scrollContainer.onscroll = () => {
    const isAtEnd =
      scrollContainer.scrollHeight - scrollContainer.scrollTop - scrollContainer.clientHeight < 8;
    isAutoScrolling =
      isAtEnd || (isAutoScrolling && scrollContainer.scrollTop >= previousScrollTop);
    previousScrollTop = scrollContainer.scrollTop;
  };
  const scrollToEnd = () =>
    isAutoScrolling && (scrollContainer.scrollTop = scrollContainer.scrollHeight);
  const observer = new ResizeObserver(scrollToEnd);
  observer.observe(content);
  observer.observe(scrollContainer);
  return () => {
    isAutoScrolling = true;
    scrollToEnd();
  };
}

/** Writes `text` to the live region. Deltas are not announced, because they are too frequent. */
export function announceToScreenReader(text) {
  getElement("announcer").textContent = text;
}

// `crypto.randomUUID` is unavailable on insecure (plain HTTP) origins.
export const generateId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
