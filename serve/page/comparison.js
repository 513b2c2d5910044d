// The dialog that shows one candidate beside the probe, or overlaid with it.

import { createElement, formatAttributes, getElement, reportErrors } from "./dom.js";
import { drawAlignedFace, drawFullImage, resetCanvas } from "./drawing.js";

const VIEW_SCALE = 1.3;
const KEY_OFFSETS = { ArrowLeft: -1, ArrowRight: 1 };

const dialog = getElement("comparison");
const probeSelect = getElement("probe-select"), opacityInput = getElement("opacity");
const probeCanvas = getElement("probe-canvas"), photoCanvas = getElement("photo-canvas");
let currentSearch, candidateIndex;
let candidatePhoto; // null while it is loading

/** Open the dialog for the candidate at `index` in the result of `search`. */
export async function showComparison(search, index) {
  if (currentSearch !== search) {
    probeSelect.replaceChildren(...search.probes.map(({ file }) => createElement("option", {}, file.name)));
  }
  [currentSearch, candidateIndex, candidatePhoto] = [search, index, null];
  const candidate = search.result.candidates[index];
  getElement("comparison-title").textContent = `${candidate.rank}. ${candidate.subject}`;
  getElement("comparison-details").textContent =
    `Score ${candidate.score.toFixed(3)}. ${formatAttributes(candidate.attributes)}`;
  if (!dialog.open) dialog.showModal();
  drawComparison();
  const photo = await search.fetchPhoto(candidate).catch((error) => {
    dialog.close();
    throw error;
  });
  // Discard the photo if another candidate was selected while it was loading.
  if (currentSearch.result.candidates[candidateIndex] === candidate) candidatePhoto = photo;
  drawComparison();
}

function drawComparison() {
  const viewMode = getElement("view-mode").value, probe = currentSearch.probes[probeSelect.selectedIndex];
  const drawPreview = (canvas, preview) =>
    viewMode === "full" ? drawFullImage(canvas, preview) : drawAlignedFace(canvas, preview, VIEW_SCALE);
  probeCanvas.hidden = viewMode === "overlay";
  opacityInput.parentElement.hidden = viewMode !== "overlay";
  probeSelect.parentElement.hidden = currentSearch.probes.length < 2;
  drawPreview(probeCanvas, probe);
  if (!candidatePhoto) return resetCanvas(photoCanvas);
  drawPreview(photoCanvas, candidatePhoto);
  if (viewMode === "overlay") drawAlignedFace(photoCanvas, probe, VIEW_SCALE, opacityInput.valueAsNumber);
}

/** Show the candidate `offset` ranks from the current one, if there is one. */
const showAdjacentCandidate = reportErrors(async (offset) => {
  const index = candidateIndex + offset;
  if (currentSearch.result.candidates[index]) await showComparison(currentSearch, index);
});

getElement("previous-button").onclick = () => showAdjacentCandidate(-1);
getElement("next-button").onclick = () => showAdjacentCandidate(1);
getElement("close-button").onclick = () => dialog.close();
dialog.oninput = drawComparison;
dialog.onclose = () => getElement("candidates").children[candidateIndex]?.firstElementChild.focus();
dialog.onkeydown = (event) => {
  const offset = KEY_OFFSETS[event.key];
  if (offset && !event.target.matches("input, select")) showAdjacentCandidate(offset);
};
