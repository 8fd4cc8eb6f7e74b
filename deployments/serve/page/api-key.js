// The API key. It is kept in this tab's session storage, and sent only in the Authorization header.

import { createElement } from "./dom.js";

let pendingPrompt = null;

/** Return the stored key, or "". */
export const loadKey = () => sessionStorage.getItem("key") ?? "";

/** Store `key` for both pages. */
export const storeKey = (key) => sessionStorage.setItem("key", key);

/** Return the UTF-8 bytes of `key` as a string, since a header holds bytes. */
export const encodeKey = (key) => String.fromCharCode(...new TextEncoder().encode(key));

/** Return the request headers for `key`, which may be "". */
export const buildAuthHeaders = (key) => key ? { Authorization: `Bearer ${encodeKey(key)}` } : {};

/** Resolve once there is a key to try instead of `rejectedKey`. Concurrent calls share one dialog. */
export async function replaceKey(rejectedKey) {
  if (rejectedKey === loadKey()) await (pendingPrompt ??= promptForKey(rejectedKey).finally(() => { pendingPrompt = null; }));
}

async function promptForKey(rejectedKey) {
  const input = createElement("input", { id: "key", type: "password", required: true, autocomplete: "off" });
  const label = rejectedKey ? "That key was refused. API key" : "This service needs its API key";
  const form = createElement("form", { method: "dialog" },
    createElement("label", { htmlFor: "key" }, label), input, createElement("button", {}, "Go on"));
  const dialog = createElement("dialog", { ariaLabel: "API key", oncancel: (event) => event.preventDefault() }, form);
  document.body.append(dialog);
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  storeKey(input.value.trim());
  dialog.remove();
}
