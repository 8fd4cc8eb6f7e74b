// DOM helpers. Strings are inserted as text, never as markup.

/** Return the element with `id`, or null. */
export const getById = (id) => document.getElementById(id);

// Falsy children are dropped, so that a child can be written as `condition && child`.
const flattenChildren = (children) => children.flat(Infinity).filter(Boolean);

/** Return a new `tag` element with `properties` and `children`. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...flattenChildren(children));
  return element;
}

/** Replace the content of `parent` with `children`, and move the focus to the new element with the same id. */
export function replaceChildren(parent, ...children) {
  const focusedId = parent.contains(document.activeElement) && document.activeElement.id;
  parent.replaceChildren(...flattenChildren(children));
  if (focusedId) getById(focusedId)?.focus();
}

/** Return a paragraph of `children` in the secondary style. */
export const createNote = (...children) => createElement("p", { className: "note" }, children);

/** Return a paragraph of `children` in the warning style. */
export const createWarning = (...children) => createElement("p", { className: "warning" }, children);

/** Cancel the second click of a double click if its target changed, as when the first one closed a menu. */
export function suppressRetargetedClicks() {
  let firstTarget;
  for (const type of ["mousedown", "click"]) {
    document.addEventListener(type, (event) => {
      if (event.detail === 1 && type === "mousedown") firstTarget = event.target;
      if (event.detail > 1 && event.target !== firstTarget) {
        event.preventDefault();
        event.stopPropagation();
      }
    }, { capture: true });
  }
}
