// REST API client. The bearer token is in sessionStorage, so it is discarded when the tab closes.

import { getElement } from "./dom.js";

export const TOKEN_KEY = "token";
const RETRY_STATUSES = new Set([502, 503, 504]);
const RETRY_DELAY_MS = 500;
const MAX_RETRY_DELAY_MS = 4000;
const DEFAULT_RETRY_TIMEOUT_MS = 30_000;
// A version 1 .npy file starts with 8 bytes of magic string and version, then its header length as a uint16.
const NPY_HEADER_LENGTH_OFFSET = 8;
const NPY_PREFIX_BYTES = 10;

// Fetches `v1/${path}` and returns the body, which the Response method named `bodyType` reads.
// `options` are those of fetch(), plus `query` and `retryTimeout`: a network error or an unavailable service is
// retried for that many milliseconds. An HTTP error throws an Error whose `status` is the status code.
export async function fetchBody(path, bodyType, { query, retryTimeout = DEFAULT_RETRY_TIMEOUT_MS, ...options } = {}) {
  const url = query ? `v1/${path}?${new URLSearchParams(query)}` : `v1/${path}`;
  let deadline;
  try {
    for (let delay = RETRY_DELAY_MS; ; delay = Math.min(2 * delay, MAX_RETRY_DELAY_MS)) {
      try {
        return await sendRequest(url, bodyType, options);
      } catch (error) {
        const isNetworkError = error instanceof TypeError;
        if (!isNetworkError && !RETRY_STATUSES.has(error.status)) throw error;
        deadline ??= performance.now() + retryTimeout;
        if (performance.now() > deadline) throw isNetworkError ? new Error("The service cannot be reached.") : error;
      }
      getElement("reconnecting").hidden = false;
      await new Promise((resolve) => setTimeout(resolve, delay));
    }
  } finally {
    if (deadline) getElement("reconnecting").hidden = true;
  }
}

export function fetchJson(path, options) {
  return fetchBody(path, "json", options);
}

export function postJson(path, body, options) {
  const headers = { "Content-Type": "application/json" };
  return fetchJson(path, { ...options, method: "POST", headers, body: JSON.stringify(body) });
}

// Fetches a .npy file, and returns its values as a flat `ArrayType`.
export async function fetchNpy(path, ArrayType, options) {
  const buffer = await fetchBody(path, "arrayBuffer", options);
  const headerLength = new DataView(buffer).getUint16(NPY_HEADER_LENGTH_OFFSET, true);
  return new ArrayType(buffer, NPY_PREFIX_BYTES + headerLength);
}

// A plain link cannot send the Authorization header, so the file passes through a Blob.
export async function downloadFile(path, query, fileName) {
  const href = URL.createObjectURL(await fetchBody(path, "blob", { query }));
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  URL.revokeObjectURL(href);
}

// Returns a function that aborts the signal it last returned, and returns a new one.
// Requests that use these signals cannot deliver a stale response.
export function createSignalSource() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}

async function sendRequest(url, bodyType, options) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const headers = { ...options.headers };
  if (token) headers.Authorization = `Bearer ${encodeURI(token)}`; // fetch() rejects a non-Latin-1 header
  const response = await fetch(url, { ...options, headers });
  const body = response.ok
    ? await response[bodyType]()
    : await response.json().catch(() => ({ detail: `${response.status} ${response.statusText}` }));
  options.signal?.throwIfAborted();
  if (!response.ok) throw Object.assign(new Error(body.detail), { status: response.status });
  return body;
}
