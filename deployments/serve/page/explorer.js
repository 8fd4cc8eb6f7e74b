// The explorer's entry point. Each change of the view state reloads the results from the version being served.

import { debounceTask } from "./debounce.js";
import { getById, suppressRetargetedClicks } from "./dom.js";
import { loadUserDrivers } from "./drivers.js";
import { loadItemView } from "./item.js";
import { buildPanels, collapsePanelsOnNarrowScreens, syncPanels } from "./panels.js";
import { loadRecommendationsView } from "./recommendations.js";
import { showError, showLoading, showResults } from "./results.js";
import { VersionChangedError, connectToService, lookUpRecords } from "./service.js";
import { showAddedItems } from "./user-panel.js";
import { addChangeListener, getEntries, getText } from "./view.js";

async function loadResults(signal) {
  const service = await connectToService(signal);
  buildPanels(service.model);
  const user = getText("user");
  const itemId = getText("item");
  const records = await lookUpRecords(service, { users: [user], items: getEntries("rated").map(([id]) => id) });
  showAddedItems(service.model, records.items);
  const isKnownUser = records.users.has(user);
  const [view, drivers] = await Promise.all([
    itemId ? loadItemView(service, isKnownUser, itemId) : loadRecommendationsView(service, isKnownUser),
    loadUserDrivers(service, isKnownUser ? user : null),
  ]);
  return { ...view, drivers };
}

const loadTask = debounceTask(loadResults, showResults, (error) =>
  error instanceof VersionChangedError ? refreshPage() : showError(error, refreshPage));

function refreshPage() {
  syncPanels();
  showLoading();
  loadTask.start();
}

getById("skip").onclick = () => getById("results").focus();
suppressRetargetedClicks();
collapsePanelsOnNarrowScreens();
addChangeListener(refreshPage);
refreshPage();
