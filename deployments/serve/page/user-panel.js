// The user panel: a user id, and the items added to that user's history.

import { MAX_QUERY_LENGTH, createCombobox } from "./combobox.js";
import { createElement, getById, replaceChildren } from "./dom.js";
import { createField } from "./fields.js";
import { formatActivity, formatItemDetails, getItemName } from "./format.js";
import { isValidRating } from "./query.js";
import { getEntries, getValue, setValue } from "./view.js";

const SUGGESTION_COUNT = 20;
const MAX_K = 1000; // the limit of /v1/search
const MAX_SCALE_STEPS = 100;

const recordCache = new Map(); // so that added items keep their names while the service is unreachable
let renderedRowsKey = "";

/** Fill the panel with the inputs for `model`. */
export function buildUserPanel(model) {
  const itemLabel = model.scale ? "Rate an item, found by name" : "Add an item that you viewed, found by name";
  replaceChildren(getById("user-inputs"),
    createElement("label", { htmlFor: "field.user" }, "A user's id, or nothing for someone new"), createUserInput(),
    createElement("label", { htmlFor: "item-search" }, itemLabel), createItemInput(model));
}

/** Display the added items for `model`, after caching `records`, a Map from id to /v1/lookup record. */
export function showAddedItems(model, records = []) {
  for (const [id, record] of records) recordCache.set(id, record);
  const rows = getEntries("rated").map(([id, rating]) => [recordCache.get(id) ?? { item: id }, rating]);
  const rowsKey = JSON.stringify([model.version, rows]);
  if (rowsKey === renderedRowsKey) return; // rendering again would close an open rating menu
  replaceChildren(getById("added"), rows.map(([item, rating]) => createItemRow(model, item, rating)));
  renderedRowsKey = rowsKey;
}

function createUserInput() {
  return createCombobox(createField("user", { type: "search", placeholder: "Someone new" }), {
    getParameters: () => ({ among: "users", k: SUGGESTION_COUNT }),
    buildOptions: ({ users }) => ({
      options: users.map((record) => ({ label: record.user, detail: formatActivity(record), value: record.user })),
      emptyMessage: "No user has that in their id",
    }),
    onSelect: (user) => setValue("user", user),
    autoSelect: false,
  });
}

function createItemInput(model) {
  const input = createElement("input", { id: "item-search", type: "search", maxLength: MAX_QUERY_LENGTH });
  const toOption = (item) => ({ label: getItemName(model, item), detail: formatItemDetails(model, item), value: item });
  return createCombobox(input, {
    getParameters: () => ({ among: "items", k: Math.min(SUGGESTION_COUNT + getEntries("rated").length, MAX_K) }),
    buildOptions: ({ items }) => ({
      options: items.filter(({ item }) => getValue(`rated.${item}`) === null).map(toOption),
      emptyMessage: items.length ? "You have added every item by that name" : "No item has those words in its name",
    }),
    onSelect: (item) => {
      input.value = "";
      recordCache.set(item.item, item);
      setValue(`rated.${item.item}`, "");
      getById(`rating.${item.item}`)?.focus();
    },
  });
}

function createItemRow(model, item, rating) {
  const name = getItemName(model, item);
  const removeButton = createElement("button", { id: `remove.${item.item}`, type: "button", ariaLabel: `Remove ${name}` }, "×");
  removeButton.onclick = () => {
    setValue(`rated.${item.item}`, null);
    getById("item-search").focus();
  };
  const isUnrated = model.scale && !isValidRating(model, rating);
  return createElement("li", { className: "row" },
    createElement("div", {}, name, createElement("small", {}, formatItemDetails(model, item)),
      isUnrated && createElement("small", { className: "warning" }, "Counts once you rate it")),
    model.scale && createRatingMenu(model, item, isUnrated ? null : Number(rating)), removeButton);
}

function createRatingMenu(model, item, rating) {
  const levels = new Set([...computeScaleLevels(model.scale), rating ?? model.scale.low]);
  const options = [...levels].sort((a, b) => b - a).map((level) =>
    createElement("option", { selected: level === rating }, String(level)));
  const menu = createElement("select", { id: `rating.${item.item}`, ariaLabel: `Your rating of ${getItemName(model, item)}` },
    createElement("option", { value: "" }, "Rate…"), options);
  menu.onchange = () => setValue(`rated.${item.item}`, menu.value);
  return menu;
}

// A scale that is continuous, or has more than MAX_SCALE_STEPS, is divided into 10 steps.
function computeScaleLevels({ low, high, step }) {
  const stepCount = step && (high - low) / step <= MAX_SCALE_STEPS ? Math.round((high - low) / step) : 10;
  const computeLevel = (_, index) => index ? Number((low + (high - low) * index / stepCount).toPrecision(6)) : low;
  return [...Array.from({ length: stepCount }, computeLevel), high];
}
