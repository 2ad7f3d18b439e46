// The dialogs for signing in, confirming an action and showing a secret.

import { createCopyButton, getElement } from "../playground/dom.js";
import { createErrorEntry, renderError } from "../playground/errors.js";
import { sendAdminRequest, setAdminKey } from "./admin-client.js";

const signInDialog = getElement("sign-in");
const confirmationDialog = getElement("confirmation");
const secretDialog = getElement("secret");
const secretValue = getElement("secret-value");

/** Asks `main.js` to load the current view's data again. */
export const requestRefresh = () => dispatchEvent(new Event("refreshrequest"));

/**
 * Opens `dialog`, whose form calls `submit`. The dialog closes when that succeeds, and otherwise
 * stays open with the error and everything that was typed.
 */
export function openFormDialog(dialog, submit, onSuccess) {
  const form = dialog.querySelector("form");
  const errorMessage = form.querySelector(".error-message");
  const isPending = () => form.ariaBusy === "true";
  errorMessage.replaceChildren();
  dialog.oncancel = (event) => {
    if (isPending()) event.preventDefault();
  };
  form.elements.cancel.onclick = () => isPending() || dialog.close("cancel");
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (isPending()) return;
    form.ariaBusy = "true";
    errorMessage.replaceChildren();
    try {
      const result = await submit(form.elements);
      dialog.close("success");
      onSuccess?.(result);
      requestRefresh();
    } catch (error) {
      errorMessage.replaceChildren(...renderError(createErrorEntry(error)));
      errorMessage.scrollIntoView({ block: "nearest" });
      if (error.status === 401) showSignInDialog();
    } finally {
      form.ariaBusy = null;
    }
  };
  dialog.returnValue = "";
  dialog.showModal();
}

export function showSignInDialog() {
  if (signInDialog.open) return;
  openFormDialog(signInDialog, async (fields) => {
    const key = fields.key.value.trim();
    await sendAdminRequest("keys", { key, query: { limit: 1 } }).catch((error) => {
      // The gateway's message for a 401 explains the header, which this page sets itself.
      throw error.status === 401 ? new Error("This is not the gateway's admin key.") : error;
    });
    setAdminKey(key);
    fields.key.value = "";
  });
}

export function confirmAction({ title, text, label, action, onSuccess }) {
  getElement("confirmation-title").textContent = title;
  getElement("confirmation-text").replaceChildren(...[text].flat());
  confirmationDialog.querySelector("[name=confirm]").textContent = label;
  openFormDialog(confirmationDialog, action, onSuccess);
}

export function showSecret({ name, key }) {
  getElement("secret-title").textContent = `The secret of ${name}`;
  secretValue.textContent = key;
  secretDialog.showModal();
}

secretDialog
  .querySelector("figcaption")
  .append(createCopyButton("Copy", () => secretValue.textContent));
// Only "Done" closes the dialog, because the secret cannot be shown again.
secretDialog.oncancel = (event) => event.preventDefault();
secretDialog.onsubmit = (event) => {
  event.preventDefault();
  secretValue.replaceChildren();
  secretDialog.close();
};
// A browser without `closedby` closes the dialog at the second Escape.
secretDialog.onclose = () => {
  if (secretValue.textContent && !secretDialog.open) secretDialog.showModal();
};
addEventListener("beforeunload", (event) => secretDialog.open && event.preventDefault());
