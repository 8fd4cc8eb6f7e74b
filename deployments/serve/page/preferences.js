// The weights and filters panels.

import { createCombobox } from "./combobox.js";
import { createElement, getById, replaceChildren } from "./dom.js";
import { createField } from "./fields.js";
import { formatCount } from "./format.js";
import { getFilterColumns, getPredictedCriteria } from "./query.js";
import { setValue } from "./view.js";

const MAX_SUGGESTED_VALUES = 200;

/** Fill both panels with the criteria and item columns of `model`. */
export function buildPreferencePanels(model) {
  replaceChildren(getById("weights"), getPredictedCriteria(model).map(createWeightRow));
  replaceChildren(getById("filters"), [...getFilterColumns(model)].map(createFilterRow));
}

function createWeightRow(name) {
  const slider = createField(`weight.${name}`, { type: "range", min: 0, max: 5, step: 0.5, defaultValue: 1, ariaLabel: name });
  return createElement("div", { className: "row" }, createElement("span", {}, name), slider, createElement("output", { ariaHidden: true }));
}

function createFilterRow([name, column]) {
  const inputs = column.values ? createValueInput(name) : [createBoundInput(name, "from", column.low), createBoundInput(name, "to", column.high)];
  return createElement("div", { className: "row" }, createElement("span", {}, name), inputs);
}

// A text input, since type="number" reports invalid text as an empty value.
const createBoundInput = (name, prefix, bound) =>
  createField(`${prefix}.${name}`, { placeholder: `${prefix} ${bound ?? ""}`, ariaLabel: `${name} ${prefix}` });

function createValueInput(column) {
  return createCombobox(createField(`is.${column}`, { type: "search", placeholder: "any", ariaLabel: column }), {
    getParameters: () => ({ among: "values", column, k: MAX_SUGGESTED_VALUES }),
    buildOptions: ({ values }) => ({
      options: values.map(({ value, items }) => ({ label: value, detail: formatCount(items, "items"), value })),
      emptyMessage: `No ${column} has that in it`,
    }),
    onSelect: (value) => setValue(`is.${column}`, value),
  });
}
