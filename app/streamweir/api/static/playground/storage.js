// State that survives a reload. `sessionStorage` is per tab, and is cleared when the tab closes.

// Includes the path, so that gateways mounted on one origin do not share API keys or conversations.
export const STORAGE_PREFIX = `streamweir:${location.pathname}:`;

export function loadStoredValue(name) {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_PREFIX + name)) ?? undefined;
  } catch {
    return undefined;
  }
}

/** Returns false if the storage is full or disabled. */
export function storeValue(name, value, replacer) {
  try {
    // Remove first, so that a write that exceeds the quota does not leave a stale value.
    sessionStorage.removeItem(STORAGE_PREFIX + name);
    sessionStorage.setItem(STORAGE_PREFIX + name, JSON.stringify(value, replacer));
    return true;
  } catch {
    return false;
  }
}
