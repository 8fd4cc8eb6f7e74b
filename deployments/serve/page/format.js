// Formatting items, counts and ratings as text.

const MAX_ATTRIBUTES = 4;
const MAX_VALUE_LENGTH = 60;

/** Return the value of `item` in the name column of `model`, or else its id. */
export const getItemName = (model, item) => item.attributes?.[model.name_column] ?? item.item;

/** Return `count` followed by `pluralNoun`, or by its singular for 1. */
export const formatCount = (count, pluralNoun) => `${count.toLocaleString("en")} ${count === 1 ? pluralNoun.slice(0, -1) : pluralNoun}`;

/** Return the non-zero counts of `reviews` and `events` as text. */
export const formatActivity = ({ reviews, events }) =>
  [reviews && formatCount(reviews, "reviews"), events && formatCount(events, "events")].filter(Boolean).join(", ");

/** Return `[column, value]` for each non-null attribute of `item`, except the name column of `model`. */
export const getAttributes = (model, item) =>
  Object.entries(item.attributes ?? {}).filter(([name, value]) => name !== model.name_column && value !== null);

/** Return one line for `item` of `model`: its `pinnedColumns` in full, then a few other attributes, truncated. */
export function formatAttributes(model, item, pinnedColumns = []) {
  const attributes = getAttributes(model, item);
  const pinned = attributes.filter(([name]) => pinnedColumns.includes(name));
  const others = attributes.filter(([name]) => !pinnedColumns.includes(name)).map(([name, value]) => [name, truncateText(String(value))]);
  return [...pinned, ...others].slice(0, Math.max(MAX_ATTRIBUTES, pinned.length)).map(([name, value]) => `${name} ${value}`).join(" · ");
}

/** Return the attributes and id of `item` of `model`, which distinguish items with the same name. */
export const formatItemDetails = (model, item) =>
  [formatAttributes(model, item), getItemName(model, item) !== item.item && `id ${item.item}`].filter(Boolean).join(" · ");

/** Return `value` with a precision that suits the scale from `low` to `high`. */
export const formatRating = (value, { low, high }) => value.toFixed(high - low > 1 ? 1 : 2);

function truncateText(text) {
  const codePoints = [...text];
  return codePoints.length > MAX_VALUE_LENGTH ? `${codePoints.slice(0, MAX_VALUE_LENGTH).join("")}…` : text;
}
