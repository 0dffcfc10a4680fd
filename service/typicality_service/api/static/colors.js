// The scatter plot's color schemes. Each has `colorBy` and `pointColor`, which are regl-scatterplot's options,
// and `legend`, a list of [color, text] pairs.

import { formatNumber } from "./format.js";

// Quantiles are rounded down to this many bins, one per step of the gamma slider.
export const BIN_COUNT = 100;

// regl-scatterplot's names for a point's `z` and `w` values.
const BY_LABEL = "valueA";
const BY_RANK = "valueB";

const HIGH_COLOR = "#d9480f";
const LOW_COLOR = "#b4bec8";
const UNLABELLED_COLOR = "#dde2e7";
const GRADIENT_STOPS = [[250, 200, 40], [235, 105, 50], [170, 50, 115], [75, 35, 135], [20, 25, 70]];
const CLASS_COLORS = [
  "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf",
];
// Further classes take hues this many degrees apart, the golden angle, so that no hue recurs.
const HUE_STEP = 137.508;
const LIGHTNESS_LEVELS = [0.3, 0.68, 0.48];

// Returns 0 unless the index's task is classification.
export function countClasses(info) {
  return info.task === "multilabel" ? 0 : Object.keys(info.classes).length;
}

// `mode` is "density", "split" or "label". `labelScale` is the response of the route /map/scale.
export function createColorScheme(mode, info, gamma, labelScale) {
  if (mode === "density") return createGradientScheme(BY_RANK, [[0, "densest"], [1, "least dense"]]);
  if (mode === "split") return createSplitScheme(gamma);
  const ticks = labelScale.map(({ value, quantile }) => [quantile, formatTick(value, info.task)]);
  const scheme = countClasses(info) > 0 ? createClassScheme(info) : createGradientScheme(BY_LABEL, ticks);
  if (info.unlabelled) {
    scheme.pointColor.push(UNLABELLED_COLOR);
    scheme.legend.push([UNLABELLED_COLOR, "unlabelled"]);
  }
  return scheme;
}

export function getBin(quantile) {
  return Math.min(Math.floor(quantile * BIN_COUNT), BIN_COUNT - 1);
}

function formatTick(value, task) {
  if (task === "multilabel") return value === 1 ? "1 label" : `${value} labels`;
  return formatNumber(value, 6);
}

// `ticks` is a list of [quantile, text] pairs.
function createGradientScheme(colorBy, ticks) {
  const pointColor = Array.from({ length: BIN_COUNT }, (_, bin) => interpolateGradient(bin / BIN_COUNT));
  const legend = ticks.map(([quantile, text]) => [pointColor[getBin(quantile)], text]);
  return { colorBy, pointColor, legend };
}

function createSplitScheme(gamma) {
  const highBinCount = Math.round(gamma * BIN_COUNT);
  const pointColor = Array.from({ length: BIN_COUNT }, (_, bin) => (bin < highBinCount ? HIGH_COLOR : LOW_COLOR));
  const legend = [[HIGH_COLOR, "H, typical"], [LOW_COLOR, "L, the rest"]];
  return { colorBy: BY_RANK, pointColor, legend };
}

function createClassScheme(info) {
  const classCount = countClasses(info);
  const pointColor = Array.from({ length: classCount }, (_, code) => CLASS_COLORS[code] ?? generateClassColor(code));
  const classNames = info.label_names?.filter((name) => Object.hasOwn(info.classes, name))
    ?? Object.keys(info.classes).sort((a, b) => a - b);
  const legend = classNames.map((name, code) => [pointColor[code], name]);
  return { colorBy: BY_LABEL, pointColor, legend };
}

// Converts an HSL color that depends on `code` to "#rrggbb".
function generateClassColor(code) {
  const lightness = LIGHTNESS_LEVELS[code % LIGHTNESS_LEVELS.length];
  const amplitude = 0.85 * Math.min(lightness, 1 - lightness);
  const channels = [0, 240, 120].map((channelOffset) => {
    const sector = ((code * HUE_STEP + channelOffset) % 360) / 30;
    return 255 * (lightness - amplitude * Math.max(-1, Math.min(sector - 3, 9 - sector, 1)));
  });
  return formatHexColor(channels);
}

// Returns the "#rrggbb" color at `fraction`, in [0, 1), of the gradient.
function interpolateGradient(fraction) {
  const position = fraction * (GRADIENT_STOPS.length - 1);
  const [start, end] = GRADIENT_STOPS.slice(Math.floor(position));
  return formatHexColor(start.map((value, channel) => value + (end[channel] - value) * (position % 1)));
}

function formatHexColor(channels) {
  return `#${channels.map((value) => Math.round(value).toString(16).padStart(2, "0")).join("")}`;
}
