// Swagger UI for the OpenAPI document, which requires the API key if the service has one.

import { buildAuthHeaders, encodeKey, loadKey, storeKey } from "./api-key.js";
import { getById } from "./dom.js";

const [form, input, errorMessage] = ["key-form", "key", "error"].map(getById);

async function renderDocument(key) {
  const response = await fetch("openapi.json", { headers: buildAuthHeaders(key) });
  const body = await response.json();
  form.hidden = response.status !== 401;
  if (!form.hidden) throw new Error(key ? "That key was refused." : "This service needs its API key.");
  if (!response.ok) throw new Error(body.error);
  errorMessage.textContent = "";
  storeKey(key);
  const swagger = SwaggerUIBundle({
    spec: body,
    dom_id: "#viewer",
    tryItOutEnabled: true,
    validatorUrl: null,
    onComplete: () => key && swagger.preauthorizeApiKey("key", encodeKey(key)),
  });
}

const showError = ({ message }) => { errorMessage.textContent = message; };

form.addEventListener("submit", (event) => {
  event.preventDefault();
  renderDocument(input.value.trim()).catch(showError);
});
renderDocument(loadKey()).catch(showError);
