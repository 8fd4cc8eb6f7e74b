// The set of control panels.

import { getById } from "./dom.js";
import { syncFields } from "./fields.js";
import { buildPreferencePanels } from "./preferences.js";
import { buildUserPanel, showAddedItems } from "./user-panel.js";
import { getEntries, getText } from "./view.js";

let currentModel = null; // the model that the controls were built for

/** Make the panels an accordion on narrow screens, so that the results stay in the viewport. */
export function collapsePanelsOnNarrowScreens() {
  const narrowScreen = matchMedia("(width < 48rem)");
  narrowScreen.onchange = () => {
    for (const panel of document.querySelectorAll("#controls details")) {
      Object.assign(panel, { name: narrowScreen.matches ? "panel" : "", open: !narrowScreen.matches });
    }
  };
  narrowScreen.onchange();
}

/** Rebuild the controls if `model` is a different version. */
export function buildPanels(model) {
  if (model.version === currentModel?.version) return;
  currentModel = model;
  getById("version").textContent = `${model.model}, version ${model.version}`;
  buildUserPanel(model);
  buildPreferencePanels(model);
  getById("controls").hidden = false;
  syncPanels();
}

/** Update the controls and their count badges from the view state. */
export function syncPanels() {
  if (!currentModel) return;
  const countEntries = (...prefixes) => prefixes.flatMap(getEntries).length;
  const counts = {
    user: countEntries("rated") + Boolean(getText("user")),
    weights: countEntries("weight"),
    filters: countEntries("is", "from", "to"),
  };
  for (const [id, count] of Object.entries(counts)) getById(`${id}-count`).textContent = count || "";
  document.body.classList.toggle("item-view", Boolean(getText("item")));
  syncFields();
  showAddedItems(currentModel);
}
