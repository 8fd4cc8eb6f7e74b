// The heading of the results: which user they are for, and which inputs the model could not use.

import { createWarning } from "./dom.js";

/**
 * Return a phrase for the user of a /v1/recommend `response` from `model`.
 * `isKnownUser` is needed because `user_status` is "folded-in" for any request with a rating.
 */
export function describeUser(model, response, isKnownUser) {
  const isFoldedIn = response.user_status === "folded-in";
  const name = isKnownUser ? response.user : isFoldedIn && !response.user ? "you" : "someone new";
  return `${name}${isFoldedIn ? describeFoldInSource(model) : ""}`;
}

/** Return warnings about the inputs that `model` ignored in `response`, and about the id unless `isKnownUser`. */
export function createInputWarnings(model, response, isKnownUser) {
  const messages = [
    response.user && !isKnownUser && `${response.user} is not a known user.`,
    response.unknown_items.length > 0 && `Not used, since this version does not know them: ${response.unknown_items.join(", ")}.`,
    response.user_status === "folded-in" && describeFoldInLimit(model),
  ];
  return messages.filter(Boolean).map((message) => createWarning(message));
}

const hasRatingFoldIn = (model) => model.has.ratings && model.has.fold_in;

function describeFoldInSource(model) {
  if (hasRatingFoldIn(model)) return ", from these ratings";
  if (!model.retriever.fold_in) return "";
  return model.scale ? ", from the items that you rated" : ", from these views";
}

function describeFoldInLimit(model) {
  if (hasRatingFoldIn(model)) return null;
  if (!model.retriever.fold_in) return `The model ${model.model} does not learn from your items. It only leaves them out.`;
  return model.has.ratings && `The ratings that ${model.model} predicts do not follow the ones that you give here.`;
}
