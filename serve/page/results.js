// The candidate list of the latest search, and its printable report. Both use the probes as they were at search time.

import { fetchPreview } from "./api.js";
import { showComparison } from "./comparison.js";
import { cloneTemplate, createElement, formatAttributes, getElement, reportErrors } from "./dom.js";
import { drawAlignedFace, drawFullImage } from "./drawing.js";

const MAX_CONCURRENT_REQUESTS = 4;
const THUMBNAIL_SOURCE_SIDE = 640; // pixels of the preview from which a thumbnail is cropped
const THUMBNAIL_VIEW_SCALE = 1.15;
const REPORT_CANVAS_SIZE = { width: 640, height: 640 };
let currentSearch, thumbnailsLoaded;

export function showWarnings(warnings) {
  getElement("warnings").replaceChildren(...warnings.map((warning) => createElement("li", {}, warning)));
}

export function clearResults() {
  currentSearch = null;
  for (const id of ["candidates", "summary", "exclusions", "report-fields", "report-probes"]) {
    getElement(id).replaceChildren();
  }
  getElement("print-button").hidden = true;
}

/** Show `result`, the response of a search with `probes`. */
export function showResults(result, probes, examinerName) {
  const fetchPhoto = ({ photo }, parameters = {}) =>
    fetchPreview(`photos/${photo}/preview?${new URLSearchParams({ ...parameters, case: result.case ?? "" })}`);
  const search = (currentSearch = { result, probes, fetchPhoto });
  getElement("summary").textContent = formatSummary(result);
  getElement("exclusions").replaceChildren(
    ...result.exclusions.map((exclusion) => createElement("li", {}, formatExclusion(exclusion))),
  );
  showWarnings(result.warnings);
  fillReport(search, examinerName);
  const cards = result.candidates.map((candidate, index) =>
    createCandidateCard(candidate, () => showComparison(search, index)),
  );
  getElement("candidates").replaceChildren(...cards);
  getElement("print-button").hidden = false;
  getElement("results-heading").focus();
  thumbnailsLoaded = loadThumbnails(search, cards);
}

/** Draw each candidate's photo on its card, in rank order. Stop if `search` is no longer displayed. */
function loadThumbnails(search, cards) {
  const queue = search.result.candidates.entries(); // one iterator, shared by all workers
  async function runWorker() {
    for (const [index, candidate] of queue) {
      if (currentSearch !== search) return;
      await search.fetchPhoto(candidate, { side: THUMBNAIL_SOURCE_SIDE }).then(
        (photo) => drawAlignedFace(cards[index].querySelector("canvas"), photo, THUMBNAIL_VIEW_SCALE),
        (error) => (cards[index].querySelector(".attributes").textContent = error.message),
      );
    }
  }
  return Promise.all(Array.from({ length: MAX_CONCURRENT_REQUESTS }, runWorker));
}

const formatCount = (count) => count.toLocaleString("en");

function formatSummary({ candidates, gallery_size: gallerySize, filters, excluded }) {
  const summary = `${candidates.length} of ${formatCount(gallerySize)} subjects.`;
  return filters.length ? `${summary} The filters (${filters.join(", ")}) excluded ${formatCount(excluded)}.` : summary;
}

function formatExclusion({ attribute, values, unlisted_value_count: unlistedCount }) {
  const parts = values.map(({ value, subject_count: count }) => `“${value}” (${formatCount(count)})`);
  if (unlistedCount) parts.push(`and ${formatCount(unlistedCount)} more`);
  return `Excluded by ${attribute}: ${parts.join(", ")}.`;
}

function createCandidateCard(candidate, handleClick) {
  const card = cloneTemplate("candidate-template");
  card.querySelector(".subject").textContent = `${candidate.rank}. ${candidate.subject}`;
  card.querySelector(".score").textContent = `Score ${candidate.score.toFixed(3)}`;
  card.querySelector(".attributes").textContent = formatAttributes(candidate.attributes, "\n");
  card.firstElementChild.onclick = reportErrors(handleClick);
  return card;
}

/** Fill the elements and the page margins that are visible only in print. */
function fillReport({ result, probes }, examinerName) {
  const caseReference = result.case ?? "none given", requestId = result.requestId ?? "no id";
  const fields = [
    ["Case", caseReference],
    ["Examiner", examinerName],
    ["Searched", new Date().toISOString()],
    ["Release", result.release],
    ["Request", requestId],
    ...probes.map(({ file }, index) => ["Probe", `${file.name}, SHA-256 ${result.probes[index]}`]),
  ];
  setCssString("--page-header", `Case: ${caseReference}. Request: ${requestId}`);
  setCssString("--page-footer", result.notice);
  getElement("report-fields").replaceChildren(
    ...fields.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]),
  );
  for (const probe of probes) {
    const imageCanvas = createElement("canvas", REPORT_CANVAS_SIZE);
    const cropCanvas = createElement("canvas", REPORT_CANVAS_SIZE);
    drawFullImage(imageCanvas, probe);
    drawAlignedFace(cropCanvas, probe);
    getElement("report-probes").append(imageCanvas, cropCanvas);
  }
}

function setCssString(property, text) {
  document.documentElement.style.setProperty(property, `"${CSS.escape(text)}"`);
}

getElement("print-button").onclick = async () => {
  await thumbnailsLoaded;
  print();
};
