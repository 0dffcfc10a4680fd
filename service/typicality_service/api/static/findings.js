// The audit: one button per finding, the test file for leakage, and the rows to keep.

import { downloadFile, fetchJson } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { formatCount } from "./format.js";
import { wrapWithErrorDisplay } from "./messages.js";
import { isRowListOpen, openRowList } from "./row-list.js";

const FINDING_TITLES = {
  label_errors: "Wrong labels",
  duplicates: "Duplicates",
  conflicts: "Conflicts",
  outliers: "Outliers",
  leakage: "Leakage",
};

const container = getElement("findings");
const keepButton = getElement("keep");
const placementIds = new Map(); // by index id: the job that placed its test file

export function setPlacement(indexId, jobId) {
  placementIds.set(indexId, jobId);
}

// Audits `index` once the promise `drawing` settles, so that the audit does not delay the map.
export async function renderFindings(index, signal, drawing) {
  container.replaceChildren("Auditing…");
  keepButton.hidden = true;
  await Promise.allSettled([drawing]);

  const auditPath = `indexes/${index.id}/audit`;
  const query = placementIds.has(index.id) ? { placement: placementIds.get(index.id) } : {};
  const audit = await fetchJson(auditPath, { query, signal }).catch((error) => {
    if (!signal.aborted) {
      placementIds.delete(index.id); // garbage collection may have deleted the placement
      container.replaceChildren("The audit failed.");
    }
    throw error;
  });

  const openFinding = (finding) => openRowList({
    name: finding,
    title: FINDING_TITLES[finding],
    description: audit.summary[finding.replace("_", " ")],
    path: `${auditPath}/findings/${finding}`,
    exportPath: `${auditPath}/export`,
    query,
    exportQuery: { finding },
  });
  const buttons = Object.entries(audit.counts).map(([finding, count]) => {
    const properties = { name: finding, onclick: wrapWithErrorDisplay(() => openFinding(finding)) };
    return createElement("button", properties, `${FINDING_TITLES[finding]} `, createElement("b", {}, formatCount(count)));
  });
  container.replaceChildren(...buttons);
  if (audit.summary.warning) getElement("warnings").append(createElement("li", {}, audit.summary.warning));

  keepButton.textContent = `Rows to keep: ${formatCount(audit.kept)}`;
  keepButton.onclick = wrapWithErrorDisplay(() => downloadFile(`${auditPath}/keep`, query, `${index.fileStem}-keep.npy`));
  keepButton.hidden = false;

  const findings = Object.keys(audit.counts);
  const firstFinding = query.placement ? "leakage" : findings.find((finding) => audit.counts[finding] > 0);
  if (!isRowListOpen()) await openFinding(firstFinding ?? findings[0]);
}
