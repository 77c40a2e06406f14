// The playground's HTTP client for the server that serves the page.
import { decodeScene, readPageData } from "./scene.mjs";

export const server = {
  url: new URL(".", location).href,
  apiKey: sessionStorage.getItem("key") ?? "",
};

async function sendRequest(path, options = {}) {
  const headers = server.apiKey ? { Authorization: `Bearer ${server.apiKey}` } : {};
  const response = await fetch(server.url + path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const { detail = `The server returned HTTP status ${response.status}.` } = await response
    .json()
    .catch(() => ({}));
  throw Object.assign(new Error(detail), { status: response.status });
}

export const listModels = async () => (await (await sendRequest("v1/models")).json()).models;

export function generateMotion({ model, ...fields }, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields))
    if (value !== undefined) body.set(name, value);
  const path = `v1/models/${encodeURIComponent(model)}/generate`;
  return sendRequest(path, { method: "POST", body, signal });
}

/** Requests `format=html` and decodes its scene, so that the preview matches a download. */
export async function generateScene(request, signal) {
  const response = await generateMotion({ ...request, format: "html" }, signal);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return {
    ...(await decodeScene(readPageData(page))),
    notes: JSON.parse(response.headers.get("Gestures-Notes") ?? "[]"),
    wordCount: Number(response.headers.get("Gestures-Words")),
  };
}
