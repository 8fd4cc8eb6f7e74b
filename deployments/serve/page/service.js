// The HTTP client.

import { buildAuthHeaders, loadKey, replaceKey } from "./api-key.js";

class ServiceError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export class VersionChangedError extends Error {}

/** Return the JSON response to a GET of /v1/`route` with `parameters`. `signal` aborts the request. */
export const getJson = (route, parameters, signal) => sendRequest(`v1/${route}?${new URLSearchParams(parameters)}`, { signal });

const postJson = (route, body, signal) => sendRequest(`v1/${route}`, { method: "POST", body: JSON.stringify(body), signal });

/**
 * Return `{ model, get, post }`: the served model, and request functions that throw VersionChangedError
 * if another version responds. `signal` aborts all their requests.
 */
export async function connectToService(signal) {
  const model = await getJson("model", {}, signal);
  const checkVersion = (response) => {
    if (response.version !== model.version) throw new VersionChangedError();
    return response;
  };
  // An error response has no version, and a 4xx may mean that a new version lacks the criterion or item.
  const handleError = async (error) => {
    if (error.status < 500) checkVersion(await getJson("model", {}, signal));
    throw error;
  };
  return {
    model,
    get: (route, parameters) => getJson(route, parameters, signal).then(checkVersion, handleError),
    post: (route, body) => postJson(route, body, signal).then(checkVersion, handleError),
  };
}

/** Return `{ items, users }`, Maps from id to record, for the ids in `request` that `service` knows. */
export async function lookUpRecords(service, request) {
  const { items, users } = await service.post("lookup", request);
  return {
    items: new Map(items.map((record) => [record.item, record])),
    users: new Map(users.map((record) => [record.user, record])),
  };
}

async function sendRequest(path, options) {
  const key = loadKey();
  const response = await fetch(path, { ...options, headers: buildAuthHeaders(key) }).catch(() => {
    throw new ServiceError("The service cannot be reached.");
  });
  if (response.status === 401) {
    await replaceKey(key);
    return sendRequest(path, options);
  }
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  throw new ServiceError(body?.error ?? `The service answered ${response.status}.`, response.status);
}
