// The results area. Stale results are always dimmed or replaced.

import { createElement, getById, replaceChildren } from "./dom.js";
import { buildHref, getText } from "./view.js";

const LOADING_DELAY_MS = 400; // a faster response replaces the previous one without flicker

let loadingTimer = null;
let displayedItemId = "";

/** Mark the results as busy, and dim them if loading is slow. */
export function showLoading() {
  getById("results").ariaBusy = true;
  loadingTimer ??= setTimeout(() => setLoading(true), LOADING_DELAY_MS);
}

/** Display the text `title`, and the elements `content` and `drivers`. */
export function showResults({ title, content, drivers }) {
  const itemId = getText("item");
  clearTimeout(loadingTimer);
  loadingTimer = null;
  setLoading(false);
  getById("results").ariaBusy = false;
  Object.assign(getById("back"), { hidden: !itemId, href: buildHref({ item: null, peers: null }) });
  getById("title").textContent = title;
  document.title = itemId ? `${title} · multicrit` : "multicrit";
  replaceChildren(getById("content"), content);
  replaceChildren(getById("drivers"), drivers);
  if (itemId !== displayedItemId) (!itemId && getById(`item.${displayedItemId}`) || getById("results")).focus();
  if (itemId && itemId !== displayedItemId) scrollTo(0, 0);
  displayedItemId = itemId;
}

/** Replace the results with `error`, and with a button that calls `onRetry` if the error may be transient. */
export function showError(error, onRetry) {
  const isRetryable = !(error instanceof RangeError || error.status < 500);
  const content = [
    createElement("p", { id: "error", role: "alert" }, error.message),
    isRetryable && createElement("button", { id: "retry", type: "button", onclick: onRetry }, "Try again"),
  ];
  showResults({ title: "Nothing to show", content, drivers: [] });
}

function setLoading(isLoading) {
  replaceChildren(getById("loading"), isLoading && "Waiting for the service…");
  for (const id of ["response", "drivers"]) getById(id).inert = isLoading;
}
