// What a view shows in place of its data when that cannot be loaded.

import { createElement } from "../playground/dom.js";
import { createErrorEntry, renderError } from "../playground/errors.js";
import { createEmptyState } from "./components.js";
import { requestRefresh, showSignInDialog } from "./dialogs.js";
import { setPatchKey } from "./patch.js";

const SETUP_COMMANDS = `export STREAMWEIR_ADMIN_KEY=$(openssl rand -hex 32)
echo $STREAMWEIR_ADMIN_KEY
streamweir serve`;

export function renderFailure(error) {
  const state = createFailureState(error);
  state.role = "alert";
  return setPatchKey("failure", state);
}

function createFailureState(error) {
  if (error.status === 401) {
    return createEmptyState(
      "The console is locked",
      createElement("p", {}, "Sign in with this gateway's admin key."),
      createElement("button.primary", { onclick: showSignInDialog }, "Enter the admin key"),
    );
  }
  const retryButton = createElement("button", { onclick: requestRefresh }, "Try again");
  if (error.status === 403 && error.message.includes("STREAMWEIR_ADMIN_KEY")) {
    return createEmptyState(
      "The console needs an admin key",
      createElement("p", {}, ...renderError({ text: error.message })),
      createElement(
        "p",
        {},
        "Restart the gateway with a long random value in that variable, and sign in with it:",
      ),
      createElement("figure", {}, createElement("pre", {}, SETUP_COMMANDS)),
      retryButton,
    );
  }
  return createEmptyState(
    error.status === 404 ? "Not found" : "This view cannot be loaded",
    createElement("p.error-message", {}, ...renderError(createErrorEntry(error))),
    retryButton,
  );
}
