// Draws a chart, as fragments.py encodes it, as SVG. Colours are CSS variables, so a new theme needs no redraw.
// Labels and tooltips arrive as escaped HTML.

const TICK_LENGTH = 4;
const MIN_DRAG_PIXELS = 8;

// Maps between an axis's values within `limits` and pixels from `start` to `stop`.
function createScale({ log }, limits, start, stop) {
  const [forward, inverse] = log ? [Math.log, Math.exp] : [Number, Number];
  const [low, high] = limits.map(forward);
  return {
    toPixel: (value) => (value === null ? NaN : start + ((forward(value) - low) / (high - low)) * (stop - start)),
    toValue: (pixel) => inverse(low + ((pixel - start) / (stop - start)) * (high - low)),
  };
}

// Returns [value, label] pairs: the axis's own, or at most `maxCount` multiples of 1, 2 or 5 times a power of ten.
function listTicks({ ticks }, [low, high], maxCount) {
  if (ticks) return ticks.filter(([value]) => low <= value && value <= high);
  const minStep = (high - low) / maxCount;
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = [1, 2, 5, 10].find((mantissa) => mantissa * power >= minStep) * power;
  const magnitude = Math.floor(Math.log10(Math.max(-low, high)));
  const exponent = magnitude < -4 || magnitude > 5 ? magnitude : 0;
  const decimals = Math.max(exponent - Math.floor(Math.log10(step) + 1e-9), 0);
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, index) => {
    const value = (first + index) * step;
    const suffix = exponent && value ? `×10<sup>${exponent}</sup>` : "";
    return [value, `${(value / 10 ** exponent).toFixed(decimals)}${suffix}`.replaceAll("-", "−")];
  });
}

const formatCircle = (r) => `m${-r},0a${r},${r} 0 1 0 ${2 * r},0a${r},${r} 0 1 0 ${-2 * r},0`;
const MARKER_PATHS = {
  dot: formatCircle,
  ring: formatCircle,
  cross: (r) => `m${-r},${-r}l${2 * r},${2 * r}m0,${-2 * r}l${-2 * r},${2 * r}`,
  diamond: (r) => `m${-r},0l${r},${-r}l${r},${r}l${-r},${r}z`,
};

function renderLayer({ kind, x, y, colour, ...layer }, xScale, yScale) {
  // A point that is missing, or not positive on a logarithmic axis, is null. It ends a segment.
  const points = x.map((value, index) => {
    const pixel = [xScale.toPixel(value), yScale.toPixel(y[index])];
    return pixel.every(Number.isFinite) ? pixel.map((coordinate) => coordinate.toFixed(1)).join() : null;
  });
  const attributes = `class="${kind}${layer.dashed ? " dashed" : ""}" style="color: var(--${colour})"`;
  if (kind in MARKER_PATHS) {
    const marker = MARKER_PATHS[kind](layer.size / 2);
    const paths = points.map((point) => (point ? `M${point}${marker}` : ""));
    const elements = layer.tooltips.map((tooltip, index) => `<path d="${paths[index]}"><title>${tooltip}</title></path>`);
    return `<g ${attributes}>${elements.join("") || `<path d="${paths.join("")}"/>`}</g>`;
  }
  const path = points.map((point, index) => (point ? (points[index - 1] ? "L" : "M") + point : "")).join("");
  return `<path ${attributes} d="${path}" ${kind === "area" ? `opacity="${layer.opacity}"` : `stroke-width="${layer.width}"`}/>`;
}

// One chart's element and zoom. The zoom persists across new data, and resets with new axes.
class ChartView {
  #element;
  #chart = null;
  #zoom = null;
  #scales = null;
  #size = [0, 0];

  constructor(element) {
    this.#element = element;
    element.innerHTML = '<div class="drawing"></div><div class="selection" hidden></div><button hidden></button>';
    [this.drawing, this.selectionBox, this.zoomButton] = element.children;
    this.zoomButton.onclick = () => this.#setZoom(this.#zoom ? null : this.#getExtents());
    this.drawing.ondblclick = () => this.#setZoom(null);
    this.drawing.onpointerdown = (event) => this.#startDrag(event);
  }

  setChart(chart) {
    if (chart.x.label !== this.#chart?.x.label || chart.y.label !== this.#chart?.y.label) this.#zoom = null;
    this.#chart = chart;
    this.#draw();
  }

  setSize(width, height) {
    this.#size = [width, height];
    this.#draw();
  }

  #getExtents() {
    return [this.#chart.x, this.#chart.y].map(({ extent, limits }) => extent ?? limits);
  }

  #setZoom(limits) {
    this.#zoom = limits;
    this.#draw();
  }

  #startDrag(press) {
    // On a touch screen, a drag must scroll the page.
    if (press.pointerType === "touch" || press.button) return;
    const { left, top } = this.#element.getBoundingClientRect();
    const getRanges = (event) =>
      [[press.x - left, event.x - left], [press.y - top, event.y - top]].map((range) => range.sort((a, b) => a - b));
    this.drawing.setPointerCapture(press.pointerId);
    this.drawing.onpointermove = (event) => {
      const [[x0, x1], [y0, y1]] = getRanges(event);
      this.selectionBox.hidden = false;
      this.selectionBox.style = `left: ${x0}px; top: ${y0}px; width: ${x1 - x0}px; height: ${y1 - y0}px`;
    };
    this.drawing.onpointerup = (event) => {
      this.drawing.onpointermove = this.drawing.onpointerup = null;
      this.selectionBox.hidden = true;
      const ranges = getRanges(event);
      if (ranges.some(([start, stop]) => stop - start < MIN_DRAG_PIXELS)) return;
      this.#setZoom(ranges.map((range, axis) => range.map(this.#scales[axis].toValue).sort((a, b) => a - b)));
    };
  }

  #draw() {
    const [width, height] = this.#size;
    if (!width) return;
    const { x, y, layers } = this.#chart;
    const [xLimits, yLimits] = this.#zoom ?? [x.limits, y.limits];
    const [right, top, bottom] = [width - 14, 8, height - 46];
    const yTicks = listTicks(y, yLimits, (bottom - top) / 32);
    const getLength = ([, label]) => label.replace(/<.*?>/g, "").length;
    const left = (y.label ? 32 : 10) + 7 * Math.max(0, ...yTicks.map(getLength));
    const xTickWidth = 20 + 7 * Math.max(...listTicks(x, xLimits, 8).map(getLength), 3);
    const xTicks = listTicks(x, xLimits, Math.max(Math.min((right - left) / xTickWidth, 8), 2.5));
    const [xScale, yScale] = (this.#scales = [createScale(x, xLimits, left, right), createScale(y, yLimits, bottom, top)]);

    const renderLabel = (className, xPixel, yPixel, label) =>
      `<span class="${className}" style="left: ${xPixel}px; top: ${yPixel}px">${label}</span>`;
    const tickMarks = [
      ...xTicks.map(([value]) => `M${xScale.toPixel(value)},${bottom}v${-TICK_LENGTH}`),
      ...yTicks.map(([value]) => `M${left},${yScale.toPixel(value)}h${TICK_LENGTH}`),
    ];
    const box = [left, top, right - left, bottom - top];
    this.drawing.innerHTML = [
      `<svg width="${width}" height="${height}">`,
      // The inner element clips the layers.
      `<svg class="layers" x="${box[0]}" y="${box[1]}" width="${box[2]}" height="${box[3]}" viewBox="${box}">`,
      ...layers.map((layer) => renderLayer(layer, xScale, yScale)),
      `</svg><path class="frame" d="M${left},${top}H${right}V${bottom}H${left}z${tickMarks.join("")}"/></svg>`,
      ...xTicks.map(([value, label]) => renderLabel("x-tick", xScale.toPixel(value), bottom + 4, label)),
      ...yTicks.map(([value, label]) => renderLabel("y-tick", left - 5, yScale.toPixel(value), label)),
      renderLabel("x-title", (left + right) / 2, bottom + 22, x.label),
      renderLabel("y-title", 10, (top + bottom) / 2, y.label),
    ].join("");
    this.zoomButton.textContent = this.#zoom ? "Reset zoom" : "Whole prior";
    this.zoomButton.hidden = !this.#zoom && `${this.#getExtents()}` === `${[xLimits, yLimits]}`;
  }
}
