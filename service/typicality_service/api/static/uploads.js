// Uploads a file. A large one is sent in parts, of which a repeated upload sends only those that are missing.

import { fetchBody, fetchJson, postJson } from "./api.js";

const PART_BYTES = 2 ** 25; // as in the Python client, so that a file has the same id in both
// A file name's suffix, including any compression suffix: "csv" or "csv.gz".
const FORMAT_PATTERN = /[^.]*(\.(gz|zst))?$/i;

// Returns the upload's id. `onProgress` receives `{ stage, progress }`.
export async function uploadFile(file, signal, onProgress) {
  const [format] = file.name.match(FORMAT_PATTERN);
  // crypto.subtle exists only on HTTPS and on localhost.
  if (file.size > PART_BYTES && window.isSecureContext) return uploadParts(file, format, signal, onProgress);
  onProgress({ stage: "upload" });
  const upload = await fetchJson("uploads", { query: { format }, method: "POST", body: file, signal });
  return upload.id;
}

async function uploadParts(file, format, signal, onProgress) {
  const partCount = Math.ceil(file.size / PART_BYTES);
  const getPart = (index) => file.slice(index * PART_BYTES, (index + 1) * PART_BYTES);
  const manifest = { format, size: file.size, part_size: PART_BYTES, parts: [] };
  for (let index = 0; index < partCount; index++) {
    signal.throwIfAborted();
    onProgress({ stage: "checksum", progress: index / partCount });
    manifest.parts.push(await computeSha256(getPart(index)));
  }
  for (;;) {
    const { id, missing_parts: missingParts } = await postJson("uploads/multipart", manifest, { signal });
    if (missingParts.length === 0) return id;
    for (const index of missingParts) {
      onProgress({ stage: "upload", progress: index / partCount });
      await fetchBody(`uploads/${id}/parts/${index}`, "text", { method: "PUT", body: getPart(index), signal });
    }
  }
}

async function computeSha256(blob) {
  const digest = await crypto.subtle.digest("SHA-256", await blob.arrayBuffer());
  return Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
