// The page's entry point: sign-in, file input and the search form.

import { fetchJson, session } from "./api.js";
import { createElement, getElement, reportErrors } from "./dom.js";
import { getSelectedFilters, showFilters } from "./filters.js";
import { addProbe, probes } from "./probes.js";
import { clearResults, showResults, showWarnings } from "./results.js";

let examinerName;

/** Show the search form if the session has a valid key, and the sign-in form otherwise. */
async function signIn() {
  getElement("sign-in").hidden = false;
  if (!session.key) return getElement("key").focus();
  const routes = ["me", "release", "attributes"];
  const [caller, release, attributes] = await Promise.all(routes.map((route) => fetchJson(route)));
  examinerName = caller.name;
  getElement("status").textContent = `Release ${release.release}. Every search is logged, as ${examinerName}.`;
  getElement("notice").textContent = release.notice;
  showWarnings(release.warnings);
  showFilters(attributes);
  const modalities = new Set(["sketch", "nir", "thermal", ...release.modalities, "other"]);
  getElement("modality").replaceChildren(...[...modalities].map((modality) => createElement("option", {}, modality)));
  getElement("sign-in").hidden = true;
  getElement("sign-out").hidden = document.querySelector("main").hidden = false;
  getElement("file-input").focus();
}

/** Add a probe for each usable file, then throw one error that lists the others. */
async function addFiles(files) {
  const errorMessages = [];
  for (const file of files) await addProbe(file).catch((error) => errorMessages.push(error.message));
  if (errorMessages.length) throw new Error(errorMessages.join("\n"));
}

async function runSearch() {
  if (!probes.length) throw new Error("Add an image to search with.");
  const searchedProbes = probes.map((probe) => ({ ...probe })); // a snapshot, unaffected by later landmark edits
  clearResults();
  const invalidProbe = searchedProbes.find(({ hasLandmarks }) => !hasLandmarks);
  if (invalidProbe) {
    throw new Error(`${invalidProbe.file.name}: no face was found. Put the marks on its eyes and mouth, or remove it.`);
  }
  getElement("search-button").disabled = true;
  try {
    const result = await fetchJson("search", [
      ...searchedProbes.flatMap(({ file, landmarks }) => [["image", file], ["landmarks", landmarks]]),
      ...getSelectedFilters().map((filter) => ["filter", filter]),
      ["case", getElement("case").value],
      ["modality", getElement("modality").value],
      ["top_k", getElement("top-k").value],
    ]);
    showResults(result, searchedProbes, examinerName);
  } finally {
    getElement("search-button").disabled = false;
  }
}

/** Wrap an event handler so that it replaces the browser's default action and reports its errors. */
const overrideDefault = (handler) => (event) => {
  event.preventDefault();
  reportErrors(handler)(event);
};

getElement("sign-in").onsubmit = overrideDefault(() => {
  session.key = getElement("key").value.trim();
  return signIn();
});
getElement("sign-out").onclick = () => {
  sessionStorage.clear();
  location.reload();
};
getElement("search-form").onsubmit = overrideDefault(runSearch);
getElement("file-input").onchange = overrideDefault(({ target }) =>
  addFiles([...target.files]).finally(() => (target.value = "")),
);
document.ondragover = (event) => event.preventDefault();
document.ondrop = overrideDefault(({ dataTransfer }) => addFiles([...dataTransfer.files]));
reportErrors(signIn)();
