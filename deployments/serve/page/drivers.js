// The /v1/drivers sections: the criteria's weights in the overall rating, and an item's gaps to its peers.

import { createBarChart } from "./cards.js";
import { createElement, createNote } from "./dom.js";
import { formatCount, getAttributes } from "./format.js";
import { buildHref, getValue } from "./view.js";

const formatSigned = (value) => value.toLocaleString("en", { signDisplay: "exceptZero", minimumFractionDigits: 2, maximumFractionDigits: 2 });

/** Return elements for the criterion weights of a known `user`, or of all users if null, fetched from `service`. */
export async function loadUserDrivers(service, user) {
  if (!service.model.has.drivers) return [];
  const { criteria, note } = await service.get("drivers", user ? { user } : {});
  const range = { low: 0, high: Math.max(...criteria.map(({ weight }) => weight)) };
  return [
    createNote("To ", createElement("b", {}, user ?? "everyone"), ": overall points for each point of a criterion, in the stored reviews."),
    createBarChart(criteria.map(({ criterion, weight, std }) => [criterion, weight, range, `${weight.toFixed(2)} ± ${std.toFixed(2)}`])),
    createNote(note),
  ];
}

/** Return the section that compares `item` with its peers, fetched from `service`; null if unsupported. */
export async function loadItemDrivers(service, item) {
  const { model } = service;
  if (!model.has.drivers) return null;
  const columns = getAttributes(model, item).map(([name]) => name).filter((name) => model.filters[name].values && !model.filters[name].tags);
  const peers = columns.includes(getValue("peers")) ? getValue("peers") : null;
  const createLink = (column, label) =>
    createElement("a", { id: `peers.${column ?? ""}`, href: buildHref({ peers: column }), ariaCurrent: column === peers }, label);
  const gaps = await service.get("drivers", { item: item.item, ...peers && { peers } }).then(createGapTable, (error) => {
    if (error.status !== 422) throw error;
    return createNote(error.message); // the item has no peers
  });
  return createElement("section", { id: "gaps", className: "card" },
    createElement("h3", {}, "Where it leads or lags"),
    createElement("p", { className: "choices" }, "Peers:", createLink(null, "all items"), columns.map((name) => createLink(name, `same ${name}`))),
    gaps);
}

function createGapTable({ criteria, note }) {
  const createRow = (tag, cells) => createElement("tr", {}, cells.map((cell) => createElement(tag, {}, cell)));
  const rows = criteria.map(({ criterion, rating, peers, weight, gain }) =>
    createRow("td", [criterion, rating.toFixed(2), peers.toFixed(2), weight.toFixed(2), formatSigned(gain)]));
  return [
    createElement("p", { id: "peer-count" }, `Compared with ${formatCount(criteria[0].peer_count, "peers")}.`),
    createElement("table", {}, createRow("th", ["Criterion", "This", "Peers", "Weight", "Gain"]), rows),
    createNote("Ratings are a typical user's. Gain is what matching the peers would add to the overall rating, and is negative where this item is ahead. ", note),
  ];
}
