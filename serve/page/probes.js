// The probe images of the next search, each with an editor for its landmarks.

import { fetchPreview } from "./api.js";
import { cloneTemplate, getElement } from "./dom.js";
import { drawAlignedFace, drawRegion, getFaceRegion, getImageRegion } from "./drawing.js";
import { clearResults } from "./results.js";

const KEY_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const EDITOR_MESSAGE = "Drag the eye and mouth marks, or move them with the arrow keys.";
const PRECROPPED_MESSAGE = "This model uses the whole image, without landmarks.";

/** Each probe is a preview with its `file`, and `hasLandmarks`: whether its landmarks were detected or set by hand. */
export const probes = [];

export async function addProbe(file) {
  const preview = await fetchPreview("preview", [["image", file], ["case", getElement("case").value]]);
  const landmarks = preview.landmarks ?? getDefaultLandmarks(preview);
  const probe = { ...preview, file, landmarks, hasLandmarks: Boolean(preview.landmarks) };
  probes.push(probe);
  getElement("probes").append(createProbeCard(probe));
}

/** Return initial marker positions around the image center, for an image in which no face was detected. */
function getDefaultLandmarks({ width, height }) {
  const x = width / 2, y = height / 2, offset = Math.min(width, height) / 8;
  return [x - offset, y - offset, x + offset, y - offset, x, y + offset];
}

function formatHint(probe) {
  const hint = probe.whole ? PRECROPPED_MESSAGE : EDITOR_MESSAGE;
  if (probe.hasLandmarks) return hint;
  // `problem` has the form "cause; remedy". The remedy names form fields that this page does not offer.
  const [cause] = probe.problem.split(";");
  return `No marks were set: ${cause}. ${hint}`;
}

const clamp = (value, max) => Math.min(Math.max(value, 0), max);

function createProbeCard(probe) {
  const card = cloneTemplate("probe-template");
  const editorCanvas = card.querySelector(".landmark-editor canvas"), zoomInput = card.querySelector(".zoom");
  const markers = card.querySelectorAll(".marker");
  let region; // the part of the image that the editor shows

  const getLandmark = (index) => probe.landmarks.slice(2 * index, 2 * index + 2);

  function drawLandmarks() {
    markers.forEach((marker, index) => {
      const [x, y] = getLandmark(index);
      marker.style.left = `${100 * clamp((x - region.left) / region.side, 1)}%`;
      marker.style.top = `${100 * clamp((y - region.top) / region.side, 1)}%`;
    });
    drawAlignedFace(card.querySelector(".crop"), probe);
    card.querySelector(".hint").textContent = formatHint(probe);
  }

  function drawEditor() {
    region = zoomInput.checked ? getFaceRegion(probe.landmarks) : getImageRegion(probe);
    drawRegion(editorCanvas, probe, region);
    drawLandmarks();
  }

  function moveLandmark(index, x, y) {
    probe.landmarks = probe.landmarks.toSpliced(2 * index, 2, clamp(x, probe.width), clamp(y, probe.height));
    probe.hasLandmarks = true;
    drawLandmarks();
  }

  markers.forEach((marker, index) => {
    marker.hidden = probe.whole;
    marker.onpointerdown = (event) => marker.setPointerCapture(event.pointerId);
    marker.onpointermove = ({ pointerId, clientX, clientY }) => {
      if (!marker.hasPointerCapture(pointerId)) return;
      const bounds = editorCanvas.getBoundingClientRect(), scale = region.side / bounds.width;
      moveLandmark(index, region.left + (clientX - bounds.left) * scale, region.top + (clientY - bounds.top) * scale);
    };
    marker.onkeydown = (event) => {
      if (!(event.key in KEY_DIRECTIONS)) return;
      event.preventDefault();
      const [x, y] = getLandmark(index), [directionX, directionY] = KEY_DIRECTIONS[event.key];
      const stepSize = region.side / (event.shiftKey ? 25 : 250);
      moveLandmark(index, x + directionX * stepSize, y + directionY * stepSize);
    };
  });
  card.querySelector(".file-name").textContent = probe.file.name;
  zoomInput.checked = probe.hasLandmarks && getFaceRegion(probe.landmarks).side < getImageRegion(probe).side / 2;
  zoomInput.onchange = drawEditor;
  card.querySelector(".remove").onclick = () => {
    probes.splice(probes.indexOf(probe), 1);
    card.remove();
    clearResults();
    getElement("file-input").focus();
  };
  drawEditor();
  return card;
}
