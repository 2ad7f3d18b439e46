// The inputs of a lane that the conversation does not contain yet. They are stored for a reload.
//
// An item has an `input` (`content` or tool `results`) and a `state`:
//   waiting   It is sent as soon as the lane can take it.
//   sending   Its request has had no event. After a reload it is repeated with `idempotencyKey`.
//   steering  Its request to join the active run has had no response.
//   queued    The run will add it to the conversation.
//   unsent    It was refused. The user can retry, edit or discard it.
// `isSteer` is set once a run may have received it, and `isCompared` if another lane accepted it.
// A retry has `previousEntries`, with the partial answer to restore if the retry is refused.

import { createElement } from "./dom.js";
import { createUserMessage } from "./transcript.js";

const STATE_LABELS = {
  waiting: "Queued",
  steering: "Sending…",
  queued: "Queued for the next turn",
  unsent: "Not sent",
};

/** `actions` maps the label of each button of an unsent item to its handler. */
export function renderOutboxItem(item, actions) {
  const message = createUserMessage(item.input);
  if (item.state === "sending") return message;
  const isUnsent = item.state === "unsent";
  const label =
    isUnsent && item.isCompared
      ? "Not sent. Your next message sends it first."
      : STATE_LABELS[item.state];
  const buttons = Object.entries(isUnsent ? actions : {}).map(([name, handleClick]) =>
    createElement("button.text-button.small", { onclick: () => handleClick(item) }, name),
  );
  const caption = createElement(
    "p.note",
    {},
    createElement("span", {}, label),
    createElement("span", {}, ...buttons),
  );
  return createElement(`div.outbox-item.${item.state}`, {}, message, caption);
}

/** The gateway may reorder the fields of a block, so they are compared by name. */
export function isSameContent(content, otherContent) {
  const toValues = (value) =>
    typeof value === "string" ? [value] : value.map((block) => block.text ?? block.name);
  return JSON.stringify(toValues(content)) === JSON.stringify(toValues(otherContent));
}
