// The scatter plot of an index's embedding, with its legend.
// #map dispatches "rowclick" and "lasso" events, whose `detail` is a row index or a polygon in the embedding.

import { fetchJson, fetchNpy } from "./api.js";
import { BIN_COUNT, countClasses, createColorScheme, getBin } from "./colors.js";
import { createElement, createSwatch, getElement } from "./dom.js";
import { hideTooltip, showTooltip } from "./tooltip.js";
import createScatterplot from "./vendor/regl-scatterplot.js";

const MARGIN_FACTOR = 1.05;
const MAX_LASSO_VERTICES = 200; // keeps the request's URL under 8 KB

const container = getElement("map");
const legendElement = getElement("legend");
const marker = getElement("marker");
const lassoButton = getElement("lasso");

let plot;
// { index, labelScale, rowStride, extent }. Point i is row i * rowStride, at its coordinates divided by extent.
let drawn;
let colorOptions;
let highlightedRows = [];
let markedPosition;
let isLassoActive = false;
let drawQueue = Promise.resolve();

// Draws are queued, because regl-scatterplot rejects a draw() call while another is in progress.
export function drawIndex(index, signal) {
  delete container.dataset.drawn;
  drawn = undefined;
  highlightedRows = [];
  setMarker(undefined);
  hideTooltip();
  legendElement.replaceChildren();
  drawQueue = drawQueue.catch(() => {}).then(() => drawEmbedding(index, signal));
  return drawQueue;
}

export function setColors(mode, gamma) {
  colorOptions = { mode, gamma };
  if (drawn) applyColors(drawn);
}

// Enlarges the points of `rows`, and fades the others.
export function highlightRows(rows) {
  highlightedRows = rows;
  if (!drawn) return;
  const { rowStride } = drawn;
  const points = Array.from(new Set(rows.filter((row) => row % rowStride === 0)), (row) => row / rowStride);
  plot.select(points, { preventEvent: true });
}

// Draws a ring at the `x` and `y` of `position`, or removes it if that is undefined.
export function setMarker(position) {
  markedPosition = position;
  marker.hidden = !drawn || position?.x === undefined;
  if (marker.hidden) return;
  // The camera's view matrix maps to coordinates in which the canvas's height spans [-1, 1].
  const view = plot.get("cameraView");
  const halfHeight = container.clientHeight / 2;
  marker.style.left = `${container.clientWidth / 2 + halfHeight * (view[0] * position.x / drawn.extent + view[12])}px`;
  marker.style.top = `${halfHeight * (1 - view[5] * position.y / drawn.extent - view[13])}px`;
}

async function drawEmbedding(index, signal) {
  signal.throwIfAborted();
  plot?.deselect({ preventEvent: true });
  plot?.clear();
  getElement("map-tools").hidden = !index.arrays.embedding;
  if (!index.arrays.embedding) {
    legendElement.replaceChildren("This index was built without an embedding.");
    return;
  }
  const classCount = countClasses(index.info);
  const download = Promise.all([
    fetchNpy(`indexes/${index.id}/map`, Float32Array, { signal }),
    index.arrays.labels && classCount === 0 ? fetchJson(`indexes/${index.id}/map/scale`, { signal }) : [],
  ]);
  plot ??= createPlot(); // overlaps with the download
  const [values, labelScale] = await download;
  const pointCount = values.length / 4;
  // `labelValues` holds class codes, or the quantiles of a regression target.
  const [x, y, rankQuantiles, labelValues] = [0, 1, 2, 3].map((part) =>
    values.subarray(part * pointCount, (part + 1) * pointCount),
  );

  const extent = MARGIN_FACTOR * Math.max(findMaxMagnitude(x), findMaxMagnitude(y), 1e-9);
  const colorIndices = classCount > 0 ? labelValues : labelValues.map(getBin);
  const points = {
    x: x.map((value) => value / extent),
    y: y.map((value) => value / extent),
    z: colorIndices.map((value) => (value < 0 ? classCount || BIN_COUNT : value)), // the last color if unlabelled
    w: rankQuantiles.map(getBin),
  };
  fitView();
  plot.set(choosePointStyle(pointCount));
  applyColors({ index, labelScale });
  await plot.draw(points, { zDataType: "categorical", wDataType: "categorical" });
  signal.throwIfAborted();

  drawn = { index, labelScale, extent, rowStride: Math.ceil(index.info.rows / pointCount) };
  applyColors(drawn); // The options and the list may have changed during the draw.
  highlightRows(highlightedRows);
  container.dataset.drawn = pointCount; // Tests and benchmarks wait for this attribute.
}

function applyColors({ index, labelScale }) {
  const { mode, gamma } = colorOptions;
  const { colorBy, pointColor, legend } = createColorScheme(mode, index.info, gamma, labelScale);
  plot.set({ colorBy, pointColor });
  legendElement.replaceChildren(...legend.map(([color, text]) => createElement("div", {}, createSwatch(color), text)));
}

// Shows [-1, 1] on both axes. A camera distance of 1 fits only the height.
function fitView() {
  const { clientWidth, clientHeight } = container;
  if (clientWidth > 0) plot?.zoomToLocation([0, 0], Math.max(1, clientHeight / clientWidth));
}

function findMaxMagnitude(values) {
  return values.reduce((maximum, value) => Math.max(maximum, Math.abs(value)), 0);
}

function choosePointStyle(pointCount) {
  if (pointCount > 200_000) return { pointSize: 1, opacity: 0.6 };
  return { pointSize: Math.min(8, 1 + 200 / Math.sqrt(pointCount)), opacity: 0.8 };
}

function createPlot() {
  const scatterplot = createScatterplot({
    canvas: getElement("canvas"),
    backgroundColor: "#ffffff",
    pointColorHover: "#000000",
    lassoColor: "#d9480f",
    opacityInactiveScale: 0.35,
    pointSizeSelected: 3,
    pointOutlineWidth: 0,
    deselectOnDblClick: false,
    deselectOnEscape: false,
    spatialIndexUseWorker: false, // A worker delays the first draw: it must start, and receive a copy of the points.
  });
  scatterplot.subscribe("pointOver", (point) => {
    if (drawn) showTooltip(drawn.index.id, point * drawn.rowStride, scatterplot.getScreenPosition(point));
  });
  scatterplot.subscribe("pointOut", hideTooltip);
  scatterplot.subscribe("view", () => setMarker(markedPosition));
  scatterplot.subscribe("lassoStart", () => (isLassoActive = true));
  scatterplot.subscribe("lassoEnd", handleLassoEnd);
  scatterplot.subscribe("select", ({ points }) => {
    if (!drawn || isLassoActive || points.length === 0) return;
    container.dispatchEvent(new CustomEvent("rowclick", { detail: points.at(-1) * drawn.rowStride }));
  });
  return scatterplot;
}

// The service evaluates the polygon, because the plot may hold only a subsample of the rows.
function handleLassoEnd({ coordinates }) {
  isLassoActive = false;
  if (!drawn || coordinates.length < 3) {
    highlightRows(highlightedRows); // a click in lasso mode has cleared the plot's selection
    return;
  }
  const stride = Math.ceil(coordinates.length / MAX_LASSO_VERTICES);
  const vertices = coordinates
    .filter((_, position) => position % stride === 0)
    .map((vertex) => vertex.map((value) => value * drawn.extent));
  container.dispatchEvent(new CustomEvent("lasso", { detail: vertices }));
}

lassoButton.onclick = () => {
  const isPressed = lassoButton.ariaPressed !== "true";
  lassoButton.ariaPressed = isPressed;
  plot?.set({ mouseMode: isPressed ? "lasso" : "panZoom" });
};
getElement("fit").onclick = fitView;
getElement("show-all").onclick = () => highlightRows([]);
new ResizeObserver(fitView).observe(container);
