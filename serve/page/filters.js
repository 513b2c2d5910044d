// The filter controls: one fieldset for each attribute of the gallery.

import { createElement, getElement } from "./dom.js";

const AMBIGUOUS_DATES_MESSAGE = "The order of day and month in the stored dates is ambiguous; either reading is kept.";
let controls = [];

/** Return the filters that the user has set, in the syntax of the `filter` field, such as "age=20..30". */
export const getSelectedFilters = () => controls.flatMap(({ getFilters }) => getFilters());

/** Show a control for each of `attributes`, except those that list a single value. */
export function showFilters(attributes) {
  controls = attributes.filter(({ values }) => values.length !== 1).map(createControl);
  getElement("filters").replaceChildren(...controls.map(({ fieldset }) => fieldset));
  getElement("filter-panel").hidden = !controls.length;
}

function createControl(attribute) {
  const fieldset = createElement("fieldset", {}, createElement("legend", {}, attribute.name));
  const getConditions = (attribute.type === "text" ? addTextInputs : addRangeInputs)(fieldset, attribute);
  return { fieldset, getFilters: () => getConditions().map((condition) => attribute.name + condition) };
}

/** Add the inputs of a number or date attribute, and return a function that reads their conditions. */
function addRangeInputs(fieldset, { type, date_order: dateOrder }) {
  const properties =
    type === "date" ? { placeholder: "YYYY[-MM-DD]", className: "date" } : { type: "number", step: "any" };
  const inputs = ["from", "to"].map((label) => addInput(fieldset, label, properties));
  if (dateOrder === "ambiguous") fieldset.append(createElement("p", { className: "hint" }, AMBIGUOUS_DATES_MESSAGE));
  return () => {
    const [lowerBound, upperBound] = inputs.map((input) => input.value.trim());
    return lowerBound || upperBound ? [`=${lowerBound}..${upperBound}`] : [];
  };
}

/** Add the inputs of a text attribute, and return a function that reads their conditions. */
function addTextInputs(fieldset, { values }) {
  const checkboxes = values.map((value) => addInput(fieldset, value, { type: "checkbox" }));
  const labels = values.length ? { "~": "contains" } : { "=": "is", "~": "contains" };
  const inputs = Object.entries(labels).map(([operator, label]) => ({ operator, input: addInput(fieldset, label) }));
  return () => [
    ...values.filter((_, index) => checkboxes[index].checked).map((value) => `=${value}`),
    ...inputs.filter(({ input }) => input.value.trim()).map(({ operator, input }) => operator + input.value),
  ];
}

function addInput(fieldset, label, properties = {}) {
  const input = createElement("input", properties);
  const children = properties.type === "checkbox" ? [input, " ", label] : [label, " ", input];
  fieldset.append(createElement("label", {}, ...children));
  return input;
}
