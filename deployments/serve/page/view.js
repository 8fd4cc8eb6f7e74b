// The view state. It is stored only in the URL fragment, so it survives a reload and can be shared:
//
//   #user=u00007&rated.h0003=4&weight.value=2&is.city=Rome&from.price=50&to.price=150&item=h0001&peers=city

const listeners = [];
let editedKey = null; // edits of this key share the current history entry

const readState = () => new URLSearchParams(location.hash.slice(1));

/** Return the value of `key`, or null. */
export const getValue = (key) => readState().get(key);

/** Return the trimmed value of `key`, or "". */
export const getText = (key) => getValue(key)?.trim() ?? "";

/** Return `[name, value]` for each key of the form `prefix`.name. */
export const getEntries = (prefix) =>
  [...readState()].filter(([key]) => key.startsWith(`${prefix}.`)).map(([key, value]) => [key.slice(prefix.length + 1), value]);

/** Return the URL fragment of the current state with `changes` applied. A null value removes its key. */
export function buildHref(changes) {
  const state = readState();
  for (const [key, value] of Object.entries(changes)) {
    if (value === null) state.delete(key);
    else state.set(key, value);
  }
  return `#${state}`;
}

/** Set `key` to `value`. Consecutive edits of a key, such as keystrokes, share one history entry. */
export function editValue(key, value) {
  if (value === getValue(key)) return;
  history[key === editedKey ? "replaceState" : "pushState"](null, "", buildHref({ [key]: value }));
  editedKey = key;
  notifyListeners();
}

/** Make the next edit start a new history entry. */
export function commitEdit() {
  editedKey = null;
}

/** Set `key` to `value`, and commit the edit. */
export function setValue(key, value) {
  editValue(key, value);
  commitEdit();
}

/** Call `listener` after each change of the state. */
export function addChangeListener(listener) {
  listeners.push(listener);
}

function notifyListeners() {
  for (const listener of listeners) listener();
}

addEventListener("hashchange", () => {
  commitEdit();
  notifyListeners();
});
