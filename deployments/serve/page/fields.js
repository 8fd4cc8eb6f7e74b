// Inputs that are each bound to one key of the view state.

import { createElement } from "./dom.js";
import { commitEdit, editValue, getValue } from "./view.js";

/** Return an input with `properties`, bound to `key`. The key is omitted while the input has its `defaultValue`. */
export function createField(key, properties) {
  const input = createElement("input", { id: `field.${key}`, ...properties });
  input.dataset.key = key;
  input.oninput = () => editValue(key, input.value === input.defaultValue ? null : input.value);
  input.onchange = commitEdit;
  return input;
}

/** Update every field from the view state, which a link or the Back button may have changed. */
export function syncFields() {
  for (const input of document.querySelectorAll("input[data-key]")) {
    const value = getValue(input.dataset.key) ?? input.defaultValue;
    if (input.value !== value) input.value = value;
    if (input.type === "range") input.nextElementSibling.value = value;
  }
}
