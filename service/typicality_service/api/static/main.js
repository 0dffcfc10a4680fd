// Entry point: navigation, sign-in, and the events that connect the modules.
// The URL fragment holds the selected index's id or name.

import { TOKEN_KEY, createSignalSource } from "./api.js";
import { createBuildRequest } from "./build.js";
import { getElement } from "./dom.js";
import { setPlacement } from "./findings.js";
import { renderIndexList } from "./index-list.js";
import { renderIndex } from "./index-view.js";
import { JOB_KEY, resumeJob, runJob } from "./jobs.js";
import { wrapWithErrorDisplay } from "./messages.js";
import { openNeighbours, openPolygon } from "./row-list.js";

const view = getElement("view");
const renewSignal = createSignalSource();

let selectedId;

async function renderPage() {
  const signal = renewSignal();
  const reference = location.hash.slice(1);
  view.inert = true; // until renderIndex() replaces the previous index
  try {
    const selected = await renderIndexList(reference, signal, handleDelete);
    selectedId = selected?.id;
    getElement("sign-in").hidden = true;
    getElement("sign-out").hidden = !sessionStorage.getItem(TOKEN_KEY);
    if (selected) await renderIndex(selected, signal);
    else if (reference) throw new Error(`There is no index “${reference}”.`);
  } finally {
    if (!signal.aborted) view.hidden = view.inert;
  }
}

function handleDelete(indexId) {
  if (indexId === selectedId) history.replaceState(null, "", location.pathname);
  return renderPage();
}

// Opens the index that `job` built, or on which it placed a test file.
async function openJobResult(job) {
  if (!job) return;
  const { base } = job.request;
  if (base) setPlacement(base, job.id);
  history.pushState(null, "", `#${base ?? job.index}`);
  await renderPage();
}

function startPage() {
  return Promise.all([wrapWithErrorDisplay(renderPage)(), resumeJob().then(openJobResult)]);
}

getElement("build").onsubmit = wrapWithErrorDisplay(() => runJob(createBuildRequest()).then(openJobResult));

getElement("test-file").onchange = wrapWithErrorDisplay(async ({ target }) => {
  const [data] = target.files;
  target.value = ""; // so that choosing the same file again fires a change event
  if (data) await openJobResult(await runJob({ data, base: selectedId, append: false }));
});

getElement("map").addEventListener("rowclick", wrapWithErrorDisplay(({ detail }) => openNeighbours(detail)));
getElement("map").addEventListener("lasso", wrapWithErrorDisplay(({ detail }) => openPolygon(detail)));

getElement("sign-in").onsubmit = wrapWithErrorDisplay(({ target }) => {
  sessionStorage.setItem(TOKEN_KEY, target.elements.token.value.trim());
  target.reset();
  return startPage();
});

getElement("sign-out").onclick = () => {
  sessionStorage.removeItem(TOKEN_KEY);
  localStorage.removeItem(JOB_KEY);
  history.replaceState(null, "", location.pathname);
  location.reload(); // discards the project's data in memory
};

window.onhashchange = wrapWithErrorDisplay(renderPage);
wrapWithErrorDisplay(startPage)();
