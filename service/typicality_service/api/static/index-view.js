// The selected index: its title, warnings, summary, gamma, export and sampler code. Starts its map and audit.

import { downloadFile, fetchJson } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { renderFindings } from "./findings.js";
import { formatRowCount, formatTitle } from "./format.js";
import { translateMessage, wrapWithErrorDisplay } from "./messages.js";
import { resetRowList } from "./row-list.js";
import { drawIndex, setColors } from "./scatterplot.js";

const view = getElement("view");
const colorSelect = getElement("colour");
const gammaSlider = getElement("gamma");

let currentIndex;
let gamma; // not the slider's value, which would round the index's gamma to a step

export async function renderIndex(summary, signal) {
  currentIndex = await fetchJson(`indexes/${summary.id}`, { signal });
  const { info, arrays } = currentIndex;
  currentIndex.title = formatTitle(summary);
  currentIndex.fileStem = summary.names[0] ?? summary.fileName?.replace(/(?<=.)\..*/, "") ?? summary.id;
  getElement("title").textContent = currentIndex.title;
  getElement("warnings").replaceChildren(
    ...info.warnings.map((message) => createElement("li", {}, translateMessage(message))),
  );
  const reportItems = Object.entries(currentIndex.summary)
    .filter(([name]) => name !== "warnings")
    .flatMap(([name, text]) => [createElement("dt", {}, name), createElement("dd", {}, text)]);
  getElement("report").replaceChildren(...reportItems);

  colorSelect.querySelector("[value=label]").disabled = !arrays.labels;
  colorSelect.value = arrays.labels ? "label" : "density";
  gammaSlider.value = info.params.gamma;
  setGamma(info.params.gamma);
  resetRowList(currentIndex);
  view.hidden = false;
  view.inert = false;

  const drawing = drawIndex(currentIndex, signal);
  await Promise.all([drawing, renderFindings(currentIndex, signal, drawing)]);
}

function setGamma(value) {
  gamma = value;
  const rowCount = currentIndex.info.rows;
  // H and L each have at least one row.
  const highCount = Math.min(Math.max(roundHalfToEven(gamma * rowCount), 1), rowCount - 1);
  getElement("split").textContent = `${gamma}: ${formatRowCount(highCount)} in H`;
  renderSamplerCode();
  setColors(colorSelect.value, gamma);
}

// Matches Python's round(), which the service uses for the size of H. Math.round() rounds ties up.
function roundHalfToEven(value) {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

function renderSamplerCode() {
  const serviceUrl = new URL(".", location).href.slice(0, -1); // without the trailing slash
  const batchSize = Math.max(1, Math.min(64, Math.floor(currentIndex.info.rows / 4)));
  getElement("code").textContent = [
    "import typicality",
    `client = typicality.Client(${JSON.stringify(serviceUrl)})`,
    `index = client.index("${currentIndex.id}")`,
    `sampler = typicality.AdaptiveSampler(index, ${batchSize}, epochs=10)`,
    "# or the paper's:",
    `# sampler = typicality.TypicalitySampler(index, ${batchSize}, gamma=${gamma})`,
  ].join("\n");
}

colorSelect.onchange = () => setColors(colorSelect.value, gamma);

gammaSlider.oninput = () => {
  colorSelect.value = "split";
  setGamma(gammaSlider.valueAsNumber);
};

getElement("copy").onclick = wrapWithErrorDisplay(async () => {
  const codeElement = getElement("code");
  // navigator.clipboard is undefined over plain HTTP, except on localhost. The selection lets Ctrl+C work there.
  getSelection().selectAllChildren(codeElement);
  await navigator.clipboard?.writeText(codeElement.textContent);
});

getElement("export").onclick = wrapWithErrorDisplay(() =>
  downloadFile(`indexes/${currentIndex.id}/export`, { gamma }, `${currentIndex.fileStem}-rows.csv`),
);
