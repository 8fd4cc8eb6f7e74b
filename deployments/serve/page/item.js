// The detail view of one item.

import { createCard, createPopularityLine, createRatings } from "./cards.js";
import { createElement, createNote } from "./dom.js";
import { loadItemDrivers } from "./drivers.js";
import { formatAttributes, getAttributes, getItemName } from "./format.js";
import { createInputWarnings, describeUser } from "./heading.js";
import { buildUserFields } from "./query.js";
import { lookUpRecords } from "./service.js";

const SIMILAR_ITEM_COUNT = 6;

/** Return `{ title, content }` for `itemId`, fetched from `service`. `isKnownUser` selects the wording. */
export async function loadItemView(service, isKnownUser, itemId) {
  const item = (await lookUpRecords(service, { items: [itemId] })).items.get(itemId);
  if (!item) return { title: `This version lists no item ${itemId}`, content: [] };
  const [ratings, drivers, similar] = await Promise.all([
    loadRatingsSection(service, isKnownUser, itemId), loadItemDrivers(service, item), loadSimilarSection(service, itemId),
  ]);
  return {
    title: getItemName(service.model, item),
    content: [createElement("div", { className: "cards wide" }, createAttributesSection(service.model, item), ratings, drivers), similar],
  };
}

function createAttributesSection(model, item) {
  const rows = [["id", item.item], ...getAttributes(model, item)].map(([name, value]) =>
    [createElement("dt", {}, name), createElement("dd", {}, String(value))]);
  return createElement("section", { id: "columns", className: "card" },
    createElement("h3", {}, "About it"), createElement("dl", {}, rows), createPopularityLine(model, item));
}

async function loadRatingsSection(service, isKnownUser, itemId) {
  const { model } = service;
  if (!model.has.ratings) return null;
  const response = await service.post("rank", { ...buildUserFields(model), items: [itemId] });
  return createElement("section", { id: "ratings", className: "card" },
    createElement("h3", {}, `For ${describeUser(model, response, isKnownUser)}`),
    createInputWarnings(model, response, isKnownUser),
    response.items.map((item) => createRatings(model, item)));
}

async function loadSimilarSection(service, itemId) {
  const { items } = await service.get("similar", { item: itemId, k: SIMILAR_ITEM_COUNT });
  const cards = items.map((item) => createCard(service.model, item, formatAttributes(service.model, item)));
  return createElement("section", { id: "similar" },
    createElement("h3", {}, "Similar items"),
    cards.length ? createElement("ol", { className: "cards" }, cards) : createNote("The model relates no other item to this one."));
}
