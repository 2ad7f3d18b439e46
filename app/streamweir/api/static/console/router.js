// Routes are in the URL's fragment, as `#/view/id?query`, so that they never reach a server's log.

export function parseRoute() {
  const [, name, encodedId, search] = /^(?:#\/([^/?]*)\/?([^?]*)\??(.*))?/s.exec(location.hash);
  const parameters = new URLSearchParams(search);
  return {
    name,
    // Unlike `decodeURIComponent`, this accepts malformed escapes.
    id: new URLSearchParams(`id=${encodedId ?? ""}`).get("id"),
    // `cursors` has one entry for each page before the current one.
    query: { ...Object.fromEntries(parameters), cursors: parameters.getAll("cursors") },
  };
}

/** Omits empty values, and repeats the name for each item of an array. */
export function encodeQuery(query) {
  const entries = Object.entries(query).flatMap(([name, values]) =>
    [values].flat().flatMap((value) => (value ? [[name, value]] : [])),
  );
  return entries.length ? `?${new URLSearchParams(entries)}` : "";
}

export const buildHref = (path, query = {}) => `#/${path}${encodeQuery(query)}`;

/** Loads the route again if it is the current one. */
export function navigateTo(path, query, { replace = false } = {}) {
  const href = buildHref(path, query);
  history[replace || href === location.hash ? "replaceState" : "pushState"](null, "", href);
  dispatchEvent(new HashChangeEvent("hashchange"));
}
