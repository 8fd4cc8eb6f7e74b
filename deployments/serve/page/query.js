// Converting the view state to a query. A link may predate the model, so every value is validated.

import { getEntries, getText } from "./view.js";

/** Return the names of the criteria that `model` predicts. */
export const getPredictedCriteria = (model) => model.has.criteria ? Object.keys(model.criteria) : [];

/** Return a Map of the filterable columns of `model`, by name. */
export const getFilterColumns = (model) =>
  new Map(Object.entries(model.filters).filter(([name]) => name !== model.name_column));

/** Return whether `text` is a rating within a model's `scale`. */
export const isValidRating = ({ scale }, text) =>
  Boolean(scale && text?.trim()) && Number(text) >= scale.low && Number(text) <= scale.high;

/** Return the query's `user`, with its valid `ratings`, or with `events` if `model` has no rating scale. */
export function buildUserFields(model) {
  const user = getText("user") || null;
  const entries = getEntries("rated");
  if (!model.scale) return { user, events: entries.map(([item]) => item) };
  const validEntries = entries.filter(([, text]) => isValidRating(model, text));
  return { user, ratings: validEntries.map(([item, text]) => ({ item, overall: Number(text) })) };
}

/** Return the query's `weights` and `filter`, and a Map `unsupported` that describes each key that `model` rejects. */
export function buildPreferenceFields(model) {
  const weights = new Map();
  const filter = new Map();
  const unsupported = new Map();
  for (const [item, text] of getNonEmptyEntries("rated")) {
    if (model.scale && !isValidRating(model, text)) unsupported.set(`rated.${item}`, `the rating ${text} of ${item}`);
  }
  for (const [name, text] of getNonEmptyEntries("weight")) {
    if (getPredictedCriteria(model).includes(name)) weights.set(name, parseNumber(text, `The weight of ${name}`));
    else unsupported.set(`weight.${name}`, `the weight of ${name}`);
  }
  for (const prefix of ["is", "from", "to"]) {
    for (const [name, text] of getNonEmptyEntries(prefix)) {
      const condition = buildCondition(prefix, name, getFilterColumns(model).get(name), text);
      if (condition) filter.set(name, { ...filter.get(name), ...condition });
      else unsupported.set(`${prefix}.${name}`, `the filter on ${name}`);
    }
  }
  return { weights: Object.fromEntries(weights), filter: Object.fromEntries(filter), unsupported };
}

const getNonEmptyEntries = (prefix) => getEntries(prefix).map(([name, text]) => [name, text.trim()]).filter(([, text]) => text);

function buildCondition(prefix, name, column, text) {
  if (!column || Boolean(column.values) !== (prefix === "is")) return null;
  if (prefix === "is") return { [column.tags ? "has" : "="]: text };
  const hint = " Write one such as 99.5 in each box: the least under “from”, and the most under “to”.";
  return { [prefix === "from" ? ">=" : "<="]: parseNumber(text, `${name} ${prefix}`, hint) };
}

function parseNumber(text, label, hint = "") {
  if (!Number.isFinite(Number(text))) throw new RangeError(`${label}: “${text}” is not a number.${hint}`);
  return Number(text);
}
