// Shows the view of the current route, and keeps its data current.
//
// A view has a `title`, `fetchData(route, signal)` and `render(data, route)`, which returns nodes.
// It may have a `refreshIntervalMs`, and a `toolbar` that `applyQuery(query)` fills. A refresh never
// changes the toolbar, so it keeps what was typed.

import { announceToScreenReader, createElement, getElement } from "../playground/dom.js";
import { createErrorEntry, renderError } from "../playground/errors.js";
import { hasAdminKey, isAccessError, setAdminKey } from "./admin-client.js";
import { showSignInDialog } from "./dialogs.js";
import { renderFailure } from "./failures.js";
import { keysView } from "./keys.js";
import { overviewView } from "./overview.js";
import { patchChildren } from "./patch.js";
import { providersView } from "./providers.js";
import { requestView } from "./request.js";
import { requestsView } from "./requests.js";
import { parseRoute } from "./router.js";
import { streamsView } from "./streams.js";

const VIEWS = new Map([
  ["overview", overviewView],
  ["streams", streamsView],
  ["requests", requestsView],
  ["keys", keysView],
  ["providers", providersView],
]);

const heading = getElement("view-title");
const toolbar = getElement("toolbar");
const content = getElement("content");
const refreshError = getElement("refresh-error");
const autoRefreshInput = getElement("auto-refresh").control;

let view, route, loadController, refreshTimer;
// Whether `content` has data of the current route, which stays if a refresh fails.
let hasData = false;

function showRoute() {
  const previousRoute = route;
  route = parseRoute();
  const name = VIEWS.has(route.name) ? route.name : "overview";
  const nextView = name === "requests" && route.id ? requestView : VIEWS.get(name);
  if (nextView !== view) mountView(nextView, name);
  else if (route.query.cursors.length !== previousRoute.query.cursors.length) scrollTo(0, 0);
  view.applyQuery?.(route.query);
  hasData = false;
  content.ariaBusy = "true";
  loadData();
}

function mountView(nextView, name) {
  const isFirstView = !view;
  view = nextView;
  document.title = `${view.title} · streamweir console`;
  heading.textContent = view.title;
  for (const link of getElement("views").children) {
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  }
  getElement("auto-refresh").hidden = !view.refreshIntervalMs;
  getElement("refresh").hidden = view !== requestsView;
  toolbar.replaceChildren(view.toolbar ?? "");
  refreshError.replaceChildren();
  content.replaceChildren(createElement("p.loading", {}, "Loading…"));
  if (!isFirstView) heading.focus({ preventScroll: true });
  scrollTo(0, 0);
}

async function loadData() {
  clearTimeout(refreshTimer);
  loadController?.abort();
  const { signal } = (loadController = new AbortController());
  getElement("sign-out").hidden = !hasAdminKey();
  let isLocked = false;
  try {
    const data = await view.fetchData(route, signal);
    if (signal.aborted) return;
    showContent(view.render(data, route));
    refreshError.replaceChildren();
    if (content.ariaBusy) announceResult();
    hasData = true;
  } catch (error) {
    if (signal.aborted) return;
    isLocked = isAccessError(error);
    showFailure(error);
  }
  content.ariaBusy = null;
  document.body.classList.toggle("locked", isLocked);
  if (view.refreshIntervalMs && !isLocked) scheduleRefresh();
}

function announceResult() {
  const summary = content.querySelector(".empty-state h3, .pager .note");
  announceToScreenReader(summary?.textContent ?? "");
}

function scheduleRefresh() {
  refreshTimer = setTimeout(
    () => (autoRefreshInput.checked && !document.hidden ? loadData() : scheduleRefresh()),
    view.refreshIntervalMs,
  );
}

function showContent(nodes) {
  const hadFocus = content.contains(document.activeElement);
  patchChildren(content, nodes.filter(Boolean));
  if (hadFocus) restoreLostFocus();
}

/** The focused element may have been in a row that no longer exists. */
function restoreLostFocus() {
  const { activeElement, body } = document;
  if (activeElement === body || !activeElement.checkVisibility())
    heading.focus({ preventScroll: true });
}

function showFailure(error) {
  if (hasData && !isAccessError(error)) {
    const entry = createErrorEntry(error);
    const text = `The data below is out of date. ${entry.text}`;
    // Patching leaves an unchanged alert alone, so it is announced once.
    const message = createElement("p", {}, ...renderError({ ...entry, text }));
    patchChildren(refreshError, [...message.childNodes]);
    return;
  }
  hasData = false;
  refreshError.replaceChildren();
  showContent([renderFailure(error)]);
  if (error.status === 401) showSignInDialog();
}

getElement("sign-out").onclick = () => {
  setAdminKey(null);
  location.reload();
};
getElement("refresh").onclick = () => {
  content.ariaBusy = "true";
  loadData();
};
document.addEventListener("close", restoreLostFocus, { capture: true });
addEventListener("refreshrequest", loadData);
addEventListener("hashchange", showRoute);
showRoute();
