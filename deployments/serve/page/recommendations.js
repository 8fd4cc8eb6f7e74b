// The view of a user's recommendations.

import { createCard, createExplanation, createRatings } from "./cards.js";
import { createElement, createNote, createWarning } from "./dom.js";
import { formatAttributes } from "./format.js";
import { createInputWarnings, describeUser } from "./heading.js";
import { buildPreferenceFields, buildUserFields } from "./query.js";
import { lookUpRecords } from "./service.js";
import { buildHref } from "./view.js";

/** Return `{ title, content }` for the view state, fetched from `service`. `isKnownUser` selects the wording. */
export async function loadRecommendationsView(service, isKnownUser) {
  const { model } = service;
  const { weights, filter, unsupported } = buildPreferenceFields(model);
  const response = await service.post("recommend", { ...buildUserFields(model), weights, filter, explain: true });
  const { items: records } = await lookUpRecords(service, { items: response.items.flatMap(({ item, because }) => [item, ...because]) });
  const filteredColumns = Object.keys(filter);
  const cards = response.items.map((item) => createCard(
    model, item, formatAttributes(model, item, filteredColumns),
    createRatings(model, item), createExplanation(model, item, records, isKnownUser ? "they" : "you")));
  const emptyTitle = filteredColumns.length ? "No item passes these filters" : "No item is left to list";
  return {
    title: cards.length ? `For ${describeUser(model, response, isKnownUser)}` : emptyTitle,
    content: [
      createInputWarnings(model, response, isKnownUser),
      unsupported.size > 0 && createUnsupportedWarning(unsupported),
      response.unknown_values.map(createUnknownValueWarning),
      cards.length > 1 && model.has.ratings && createNote("In order of how likely each is to be picked and liked, and not of its rating alone. Predicted dislikes come last."),
      createElement("ol", { id: "list", className: "cards" }, cards),
    ],
  };
}

function createUnsupportedWarning(unsupported) {
  const descriptions = [...new Set(unsupported.values())].join(", ");
  const href = buildHref(Object.fromEntries([...unsupported.keys()].map((key) => [key, null])));
  return createWarning(`Not used, since this version cannot take it: ${descriptions}. `, createElement("a", { href }, "Clear it"));
}

function createUnknownValueWarning({ column, value, nearest }) {
  const links = nearest.map((suggestion, index) =>
    [index ? ", " : " The nearest: ", createElement("a", { href: buildHref({ [`is.${column}`]: suggestion }) }, suggestion)]);
  return createWarning(`No item has the ${column} “${value}”.`, links);
}
