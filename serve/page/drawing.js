// Drawing previews on a canvas. A preview's width, height and landmarks are in pixels of the full-size image.
// A region is a square {left, top, side} in the same coordinates.

// The crop geometry of hfr_core/imaging/alignment.py, in pixels of the crop.
const CROP_SIZE = 144;
const EYE_CENTER = [72, 48];
const EYE_MOUTH_DISTANCE = 48;

/** Return the midpoint of the eyes, its distance to the mouth, and the roll angle in radians. */
function computeFaceGeometry([leftX, leftY, rightX, rightY, mouthX, mouthY]) {
  const centerX = (leftX + rightX) / 2, centerY = (leftY + rightY) / 2;
  // -1 if the eyes are swapped; the face is then still drawn with the mouth below the eyes.
  const sign = Math.sign((rightX - leftX) * (mouthY - centerY) - (rightY - leftY) * (mouthX - centerX));
  return {
    centerX,
    centerY,
    eyeMouthDistance: Math.hypot(mouthX - centerX, mouthY - centerY),
    rollAngle: Math.atan2(sign * (rightY - leftY), sign * (rightX - leftX)),
  };
}

/** Clear the canvas and its transform, and return its context. */
export function resetCanvas(canvas) {
  const context = canvas.getContext("2d");
  context.reset();
  return context;
}

function drawImage(context, preview) {
  context.imageSmoothingQuality = "high";
  context.drawImage(preview.image, -0.5, -0.5, preview.width, preview.height); // integer landmarks are pixel centers
}

/**
 * Draw the aligned face. The canvas spans `viewScale` times the side of the crop.
 * If `opacity` is given, blend the face over the canvas instead of clearing it first.
 */
export function drawAlignedFace(canvas, preview, viewScale = 1, opacity) {
  if (!preview.landmarks) return drawFullImage(canvas, preview);
  const context = opacity === undefined ? resetCanvas(canvas) : canvas.getContext("2d");
  const { centerX, centerY, eyeMouthDistance, rollAngle } = computeFaceGeometry(preview.landmarks);
  const canvasScale = canvas.width / CROP_SIZE / viewScale, faceScale = EYE_MOUTH_DISTANCE / eyeMouthDistance;
  const verticalOffset = (viewScale - 1) * EYE_MOUTH_DISTANCE / 2;
  context.setTransform(canvasScale, 0, 0, canvasScale, canvas.width / 2, canvas.height / 2);
  context.translate(EYE_CENTER[0] + 0.5 - CROP_SIZE / 2, EYE_CENTER[1] + 0.5 - CROP_SIZE / 2 + verticalOffset);
  context.rotate(-rollAngle);
  context.scale(faceScale, faceScale);
  context.translate(-centerX, -centerY);
  context.globalAlpha = opacity ?? 1;
  drawImage(context, preview);
}

export function drawRegion(canvas, preview, { left, top, side }) {
  const context = resetCanvas(canvas);
  context.scale(canvas.width / side, canvas.height / side);
  context.translate(-left, -top);
  drawImage(context, preview);
}

export const drawFullImage = (canvas, preview) => drawRegion(canvas, preview, getImageRegion(preview));

/** Return the smallest centered region that contains the image. */
export function getImageRegion({ width, height }) {
  const side = Math.max(width, height);
  return { left: (width - side) / 2, top: (height - side) / 2, side };
}

/** Return a region that contains the face, centered between the eyes and the mouth. */
export function getFaceRegion(landmarks) {
  const { centerX, centerY, eyeMouthDistance } = computeFaceGeometry(landmarks);
  const [mouthX, mouthY] = landmarks.slice(4), side = 3.5 * Math.max(eyeMouthDistance, 8);
  return { left: (centerX + mouthX - side) / 2, top: (centerY + mouthY - side) / 2, side };
}
