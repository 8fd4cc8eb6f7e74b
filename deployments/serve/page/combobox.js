// An ARIA combobox whose options come from /v1/search.

import { debounceTask } from "./debounce.js";
import { createElement, replaceChildren } from "./dom.js";
import { getJson } from "./service.js";

export const MAX_QUERY_LENGTH = 200; // the limit of /v1/search
let menuCount = 0;

/**
 * Return an element that contains `input` and its menu.
 * @param {Function} config.getParameters - returns the /v1/search parameters other than `q`.
 * @param {Function} config.buildOptions - maps a response to `{ options: [{ label, detail, value }], emptyMessage }`.
 * @param {Function} config.onSelect - receives the selected option's value.
 * @param {boolean} config.autoSelect - whether Enter selects the first option when none is active.
 */
export function createCombobox(input, { getParameters, buildOptions, onSelect, autoSelect = true }) {
  const listbox = createElement("ul", { id: `menu${++menuCount}`, role: "listbox", ariaLabel: "Suggestions" });
  const footer = createElement("p", { role: "status" });
  // The input keeps the focus while the menu is clicked or scrolled.
  const menu = createElement("div", { className: "menu", hidden: true, tabIndex: -1, onmousedown: (event) => event.preventDefault() }, listbox, footer);
  let currentOptions = [];
  let activeIndex = -1;
  let pendingSearch;

  const searchTask = debounceTask(
    (signal) => getJson("search", { ...getParameters(), q: input.value.slice(0, MAX_QUERY_LENGTH) }, signal),
    (response) => {
      const { options, emptyMessage } = buildOptions(response);
      const omittedCount = response.matches - response[getParameters().among].length;
      showOptions(options, omittedCount ? `${omittedCount.toLocaleString("en")} more: type more to find them` : !options.length && emptyMessage);
    },
    (error) => showOptions([], error.message));

  function showOptions(options, message) {
    currentOptions = options;
    replaceChildren(listbox, options.map(({ label, detail }, index) =>
      createElement("li", { id: `${listbox.id}-${index}`, role: "option", onclick: () => selectOption(index) },
        createElement("span", {}, label), " ", createElement("small", {}, detail))));
    replaceChildren(footer, message);
    activateOption(-1);
  }

  function activateOption(newIndex) {
    activeIndex = newIndex;
    [...listbox.children].forEach((option, index) => { option.ariaSelected = index === activeIndex; });
    input.setAttribute("aria-activedescendant", listbox.children[activeIndex]?.id ?? "");
    listbox.children[activeIndex]?.scrollIntoView({ block: "nearest" });
  }

  function setExpanded(isExpanded) {
    menu.hidden = !isExpanded;
    input.ariaExpanded = isExpanded;
  }

  function openMenu() {
    showOptions([], "Searching…");
    setExpanded(true);
    pendingSearch = searchTask.start();
  }

  function closeMenu() {
    searchTask.cancel();
    showOptions([]);
    setExpanded(false);
  }

  function selectOption(index) {
    const { value } = currentOptions[index];
    closeMenu();
    onSelect(value);
  }

  async function handleKeyDown(event) {
    if (event.isComposing || !["ArrowDown", "ArrowUp", "Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Escape") return closeMenu();
    if (menu.hidden) openMenu();
    await pendingSearch; // so that the key acts on the options for the current text
    const { length } = currentOptions;
    if (event.key === "Enter") {
      const index = activeIndex < 0 && autoSelect && input.value.trim() ? 0 : activeIndex;
      if (currentOptions[index]) selectOption(index);
      else if (!autoSelect || !input.value.trim()) closeMenu();
    } else if (length) {
      activateOption(event.key === "ArrowDown" ? (activeIndex + 1) % length : (activeIndex > 0 ? activeIndex : length) - 1);
    }
  }

  Object.assign(input, { role: "combobox", ariaAutoComplete: "list", ariaExpanded: false, autocapitalize: "off", spellcheck: false });
  input.setAttribute("aria-controls", listbox.id);
  for (const [type, listener] of Object.entries({ input: openMenu, click: openMenu, keydown: handleKeyDown, blur: closeMenu })) {
    input.addEventListener(type, listener);
  }
  return createElement("div", { className: "combobox" }, input, menu);
}
