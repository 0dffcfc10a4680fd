// The build form: its file, its options, and the request that they describe.

import { getElement } from "./dom.js";

// Keyed by the `data-read` attribute of each read option's input.
const READ_OPTION_PARSERS = {
  text: String,
  json: JSON.parse,
  list: (text) => text.split(",").map((name) => name.trim()),
};

const form = getElement("build");
const fields = form.elements;
const optionInputs = [...form.querySelectorAll("details :is(input, select)")];

let hasChosenFile = false;

// Returns the argument of runJob().
export function createBuildRequest() {
  const [file] = fields.file.files;
  if (!file) throw new Error("Choose a file first.");
  const [labelFile] = fields.label_file.files;
  if (labelFile && getOptionalValue("labels")) throw new Error("Set “Label column” or “Label file (.npy)”, not both.");
  const readOptions = optionInputs
    .filter((input) => input.dataset.read && input.value)
    .map((input) => [input.name, READ_OPTION_PARSERS[input.dataset.read](input.value)]);
  return {
    data: file,
    read: Object.fromEntries(readOptions),
    params: { task: fields.task.value || "auto" },
    labels: labelFile ?? getOptionalValue("labels"),
    ids: getOptionalValue("ids"),
    name: getOptionalValue("name"),
    overwrite: fields.overwrite.checked,
  };
}

function getOptionalValue(name) {
  return fields[name].value.trim() || null;
}

function getValueProperty(input) {
  return input.type === "checkbox" ? "checked" : "value";
}

// The collapsed options describe one file. Applied to the next, an encoding would corrupt it without an error.
function handleFileChange() {
  if (hasChosenFile) {
    for (const input of optionInputs) input[getValueProperty(input)] = "";
  }
  hasChosenFile = true;
  getElement("file-name").textContent = fields.file.files[0]?.name ?? "Drop or choose a file";
  renderOptionCount();
}

function renderOptionCount() {
  const count = optionInputs.filter((input) => input[getValueProperty(input)]).length;
  getElement("option-count").textContent = count ? `(${count} set)` : "";
}

fields.file.onchange = handleFileChange;
form.oninput = renderOptionCount;

// Accept a file dropped anywhere on the page. By default the browser would navigate to the file.
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  if (event.target.type === "file" || event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  fields.file.files = event.dataTransfer.files;
  handleFileChange();
};
