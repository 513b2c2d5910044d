// DOM helpers. User-supplied text is only ever inserted as a text node, never as HTML.

export const getElement = (id) => document.getElementById(id);

export const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const formatAttributes = (attributes, separator = ", ") =>
  Object.entries(attributes).map(([name, value]) => `${name}: ${value}`).join(separator);

/** Wrap an event handler so that an error it throws is shown in the error banner. */
export const reportErrors = (handler) => async (event) => {
  getElement("error-banner").textContent = "";
  try {
    await handler(event);
  } catch (error) {
    getElement("error-banner").textContent = error.message;
  }
};
