// The components of an item card. An `item` is a record of the API, with its id in `item.item`.

import { createElement, createNote } from "./dom.js";
import { formatActivity, formatRating, getItemName } from "./format.js";
import { buildHref } from "./view.js";

const POPULAR_SHARE = 0.2; // of the catalogue

/** Return a card for `item` of `model`, with a linked title, the text `summary` and `children`. */
export function createCard(model, item, summary, ...children) {
  const title = createElement("h3", {}, Object.assign(createItemLink(model, item), { id: `item.${item.item}` }));
  return createElement("li", { className: "card" }, title, createNote(summary), children);
}

/** Return elements for the `overall` rating, its `std` and the `criteria`, as far as `model` predicts them. */
export function createRatings(model, { overall, std, criteria }) {
  if (overall === null) return [];
  const { scale } = model;
  const deviation = std !== null && createElement("span", { title: "The standard deviation of the rating" }, ` ± ${formatRating(std, scale)}`);
  const rating = createElement("span", { className: "overall" }, createElement("b", {}, formatRating(overall, scale)), deviation);
  const rows = Object.entries(criteria).map(([name, value]) => [name, value, model.criteria[name], formatRating(value, model.criteria[name])]);
  return [createElement("p", { className: "rating" }, rating, ` predicted rating, on ${scale.low} to ${scale.high}`), createBarChart(rows)];
}

/** Return a bar chart of `rows`, each `[label, value, { low, high }, formattedValue]`. */
export function createBarChart(rows) {
  return createElement("div", { className: "bars" }, rows.map(([label, value, { low, high }, text]) => [
    createElement("span", {}, label),
    createElement("meter", { min: low, max: high, value, ariaLabel: label }),
    createElement("span", {}, text),
  ]));
}

/**
 * Return the lines that explain why `model` recommends `item`.
 * @param {Map} records - /v1/lookup records by id, for the item and those in its `because`.
 * @param {string} pronoun - "you" or "they".
 */
export function createExplanation(model, item, records, pronoun) {
  const links = item.because.map((id) => createItemLink(model, records.get(id) ?? { item: id }));
  const verb = !model.scale ? "viewed" : model.event_kinds.length ? "rated or viewed" : "rated";
  return [
    links.length ? createLine("because", `Because ${pronoun} ${verb}`, links) : createPopularityLine(model, records.get(item.item)),
    item.lifts.length > 0 && createLine("lifts", "Strong on", item.lifts),
    item.lowers.length > 0 && createLine("lowers", "Weak on", item.lowers),
  ];
}

/** Return a line with the popularity in `model` of the /v1/lookup `record`, or null if there is no record. */
export function createPopularityLine(model, record) {
  if (!record) return null;
  const activity = formatActivity(record);
  if (!activity) return createLine("popularity", "New", ["nobody has picked it yet"]);
  if (record.popularity_rank > POPULAR_SHARE * model.items) return createLine("popularity", "Has", [activity]);
  return createLine("popularity", "Often picked", [activity, `in the top ${record.popularity_rank} of ${model.items.toLocaleString("en")}`]);
}

function createItemLink(model, item) {
  return createElement("a", { href: buildHref({ item: item.item, peers: null }) }, getItemName(model, item));
}

function createLine(className, label, parts) {
  return createElement("p", { className: `reason ${className}` },
    createElement("b", {}, label), " ", parts.map((part, index) => [index > 0 && " · ", part]));
}
