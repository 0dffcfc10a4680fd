// DOM helpers.

export function getElement(id) {
  return document.getElementById(id);
}

// String children become text nodes, so dataset values are never parsed as HTML.
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// CSP forbids style attributes, but not the CSSOM.
export function createSwatch(color) {
  const swatch = createElement("i");
  swatch.style.background = color;
  return swatch;
}
