// The report's viewer. `report` holds its data, which report_viewer.py describes. Lengths are in the scan's unit.
const MIN_ARROW_LENGTH = 3;  // of 127
const ARROWHEAD_LENGTH = 0.3;  // relative to the arrow length
const ARROWHEAD_HALF_WIDTH = 0.15;
const VIEW_BOX_WIDTH = 1000;
const MAX_FRAME_DURATION_MS = 250;
const MAX_LOOP_DURATION_MS = 6000;

const getElement = (id) => document.getElementById(id);
const timeSlider = getElement("slider");
const sliceSlider = getElement("slice-slider");
const planeSelect = getElement("plane");
const playButton = getElement("play");
const frameCount = report.frameLabels.length;
const arrowVectors = report.arrows?.map(({vectors}) => Int8Array.from(atob(vectors), (byte) => byte.charCodeAt(0)));
let timerId = null;

const getPlane = () => report.planes[planeSelect.selectedIndex];

function showLabel(slider, output, label) {
  output.textContent = label;
  slider.setAttribute("aria-valuetext", label);
}

// A layer's picture holds all slices in a column, and `element` shows one of them.
function showLayer(element, layer, pictureIndex) {
  const {extent, sliceLabels} = getPlane();
  const [height, width] = layer.extents[planeSelect.selectedIndex];
  const picture = element.querySelector("img");
  element.style.scale = `${width / extent[1]} ${height / extent[0]}`;
  picture.src = layer.urls[planeSelect.selectedIndex][pictureIndex];
  picture.style.height = `${100 * sliceLabels.length}%`;
  picture.style.top = `${-100 * sliceSlider.valueAsNumber}%`;
}

function formatArrowPath(x, y, dx, dy) {
  const formatHeadSegment = (offset) =>
    `M${x + dx} ${y + dy}l${-ARROWHEAD_LENGTH * dx + offset * dy} ${-ARROWHEAD_LENGTH * dy - offset * dx}`;
  const headSegments = [ARROWHEAD_HALF_WIDTH, -ARROWHEAD_HALF_WIDTH].map(formatHeadSegment);
  return `M${x} ${y}l${dx} ${dy}${headSegments.join("")}`;
}

function showArrows(frameIndex) {
  const {shape: [, sliceCount, rowCount, columnCount], spacing, unit} = report.arrows[planeSelect.selectedIndex];
  const vectors = arrowVectors[planeSelect.selectedIndex];
  const [height, width] = getPlane().extent;
  const scale = VIEW_BOX_WIDTH / width;
  const firstIndex = (frameIndex * sliceCount + sliceSlider.valueAsNumber) * rowCount * columnCount;
  const paths = Array.from({length: rowCount * columnCount}, (_, index) => {
    const [down, across] = vectors.subarray(2 * (firstIndex + index));
    if (Math.hypot(down, across) < MIN_ARROW_LENGTH) return "";
    const x = width / 2 + (index % columnCount - (columnCount - 1) / 2) * spacing;
    const y = height / 2 + (Math.floor(index / columnCount) - (rowCount - 1) / 2) * spacing;
    return formatArrowPath(...[x, y, across * unit, down * unit].map((length) => length * scale));
  });
  getElement("arrows").setAttribute("d", paths.join(""));
  getElement("arrows").parentNode.setAttribute("viewBox", `0 0 ${VIEW_BOX_WIDTH} ${height * scale}`);
}

function showFrame() {
  const frameIndex = timeSlider.valueAsNumber;
  showLabel(timeSlider, getElement("time"), report.frameLabels[frameIndex]);
  showLabel(sliceSlider, getElement("slice"), getPlane().sliceLabels[sliceSlider.valueAsNumber]);
  for (const element of document.querySelectorAll(".frame")) showLayer(element, report.image, frameIndex);
  if (report.arrows) showArrows(frameIndex);
  document.querySelectorAll(".overlay-panel").forEach((panel, overlayIndex) => {
    const overlay = report.overlays[overlayIndex];
    showLayer(panel.querySelector(".background"), report.image, overlay.backgroundIndex);
    showLayer(panel.querySelector(".overlay"), overlay, overlay.indices[frameIndex]);
    panel.querySelector(".caption").textContent = overlay.captions[overlay.indices[frameIndex]];
  });
}

function showPlane() {
  const {extent: [height, width], sliceLabels, barLength, barLabel} = getPlane();
  sliceSlider.max = sliceLabels.length - 1;
  sliceSlider.value = Math.floor(sliceLabels.length / 2);
  document.body.style.setProperty("--aspect-ratio", width / height);
  document.body.style.setProperty("--bar-width", `${100 * barLength / width}%`);
  for (const bar of document.querySelectorAll(".scale-bar")) bar.textContent = barLabel;
  showFrame();
}

function advanceFrame() {
  timeSlider.value = (timeSlider.valueAsNumber + 1) % frameCount;
  showFrame();
}

function togglePlayback() {
  if (timerId === null) {
    timerId = setInterval(advanceFrame, Math.min(MAX_FRAME_DURATION_MS, MAX_LOOP_DURATION_MS / frameCount));
  } else {
    clearInterval(timerId);
    timerId = null;
  }
  playButton.textContent = timerId === null ? "Play" : "Pause";
}

timeSlider.addEventListener("input", showFrame);
sliceSlider.addEventListener("input", showFrame);
planeSelect.addEventListener("change", showPlane);
playButton.addEventListener("click", togglePlayback);
showPlane();
