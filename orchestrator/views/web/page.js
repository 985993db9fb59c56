// Handles the controls, polls the server, and redraws the fragments that have changed.
// A frame lists the fragments' digests for one round and one pair of parameters. A report embeds all its frames,
// and decompresses all but the first only when a control is used.

const POLL_MS = 1000;
const REPLAY_MS = 600;
const isLive = "live" in document.body.dataset;
const [slider, playButton, xSelect, ySelect, errorNotice] = ["round", "play", "x", "y", "error"].map((id) =>
  document.getElementById(id),
);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function decompressElement(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

const embedded = await decompressElement("first-frame").json();
let { fragments } = embedded;
let [frame] = embedded.frames;
// Round -1 selects the latest round.
const selection = { round: -1, pair: frame.pair };

// Charts

const chartViews = new WeakMap();
const resizeObserver = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) chartViews.get(target).setSize(contentRect.width, contentRect.height);
});

function transposeChart({ x, y, layers }) {
  return { x: y, y: x, layers: layers.map((layer) => ({ ...layer, x: layer.y, y: layer.x })) };
}

// Fragments

function ensureChild(parent, className) {
  const existing = parent.querySelector(`:scope > .${className}`);
  return existing ?? parent.appendChild(Object.assign(document.createElement("div"), { className }));
}

function removePlot(plot) {
  if (!plot) return;
  resizeObserver.unobserve(plot);
  plot.remove();
}

function renderFragment(element, digest, isTransposed) {
  const key = `${digest} ${isTransposed}`;
  if (element.dataset.key === key) return;
  const [name, className, html, chart] = fragments[digest];
  Object.assign(Object.assign(element, { className }).dataset, { name, key });
  const openKeys = [...element.querySelectorAll("details[open]")].map(({ dataset }) => dataset.key);
  ensureChild(element, "text").innerHTML = html;
  for (const details of element.querySelectorAll("details")) details.open = openKeys.includes(details.dataset.key);
  if (!chart) return removePlot(element.querySelector(".plot"));
  const plot = ensureChild(element, "plot");
  chartViews.set(plot, chartViews.get(plot) ?? new ChartView(plot));
  chartViews.get(plot).setChart(isTransposed ? transposeChart(chart) : chart);
  resizeObserver.observe(plot);
}

function renderFrame() {
  for (const section of document.querySelectorAll("[data-section]")) {
    const digests = frame.sections[section.dataset.section] ?? [];
    for (const extra of [...section.children].slice(digests.length)) {
      removePlot(extra.querySelector(".plot"));
      extra.remove();
    }
    for (const [index, digest] of digests.entries()) {
      const element = section.children[index] ?? section.appendChild(document.createElement("div"));
      renderFragment(element, digest, section.dataset.section === "posterior" && Boolean(frame.isTransposed));
    }
  }
  document.title = frame.title;
  [xSelect.value, ySelect.value] = frame.pair;
  slider.max = frame.rounds.length - 1;
  slider.value = frame.rounds.indexOf(frame.round);
  slider.disabled = playButton.disabled = frame.rounds.length < 2;
  for (const button of document.querySelectorAll("[data-pair]")) {
    button.ariaPressed = `${JSON.parse(button.dataset.pair)}` === `${frame.pair}`;
  }
  // A new chart is drawn when the observer reports its size, which is before the next paint.
  requestAnimationFrame(() => setTimeout(() => (document.body.ariaBusy = Boolean(pendingRefresh))));
}

// Frames

let otherFramesPromise = null;

// A report has each pair in one order only.
async function findEmbeddedFrame({ round, pair }) {
  const others = await (otherFramesPromise ??= decompressElement("other-frames").json());
  fragments = { ...fragments, ...others.fragments };
  const matchesPair = (item) => `${item.pair.toSorted()}` === `${pair.toSorted()}`;
  const frames = [...embedded.frames, ...others.frames].filter(matchesPair);
  const match = frames.find((candidate) => candidate.round === round) ?? frames[0];
  return { ...match, pair, isTransposed: match.pair[0] !== pair[0] };
}

async function fetchFrame({ round, pair }) {
  const token = new URLSearchParams(location.search).get("token");
  const cached = Object.values(frame.sections).flat();
  const query = new URLSearchParams([["token", token], ["round", round], ["cached", cached]]);
  for (const name of pair) query.append("name", name);
  const response = await fetch(`frame?${query}`, { signal: AbortSignal.timeout(30_000) }).catch(() => {
    throw new Error("The monitor does not respond, so this page is out of date. The run itself may be in progress.");
  });
  if (!response.ok) throw new Error(await response.text());
  const update = await response.json();
  // A new config or unblinding also changes markup outside the fragments.
  if (update.frames[0].revision !== frame.revision) {
    history.replaceState(selection, "");
    location.reload();
  }
  fragments = { ...Object.fromEntries(cached.map((digest) => [digest, fragments[digest]])), ...update.fragments };
  return update.frames[0];
}

let pendingRefresh = null;

// At most one request is in flight. It is repeated if the selection changed meanwhile.
function refreshFrame() {
  pendingRefresh ??= (async () => {
    try {
      let requested;
      do {
        requested = JSON.stringify(selection);
        frame = await (isLive ? fetchFrame : findEmbeddedFrame)(selection);
      } while (requested !== JSON.stringify(selection));
      errorNotice.hidden = true;
      renderFrame();
    } catch (error) {
      document.body.ariaBusy = false;
      Object.assign(errorNotice, { hidden: false, textContent: error.message });
    } finally {
      pendingRefresh = null;
    }
  })();
  return pendingRefresh;
}

// Controls

let replayToken = null;

function setReplayToken(token) {
  replayToken = token;
  playButton.textContent = token ? "Pause" : "Replay";
}

function updateSelection(change) {
  Object.assign(selection, change);
  document.body.ariaBusy = true;
  return refreshFrame();
}

const selectStep = (step) => updateSelection({ round: step >= frame.rounds.length - 1 ? -1 : frame.rounds[step] });

slider.oninput = () => {
  setReplayToken(null);
  selectStep(slider.valueAsNumber);
};
xSelect.onchange = ySelect.onchange = () => updateSelection({ pair: [xSelect.value, ySelect.value] });
for (const button of document.querySelectorAll("[data-pair]")) {
  button.onclick = () => updateSelection({ pair: JSON.parse(button.dataset.pair) });
}
playButton.onclick = async () => {
  const token = replayToken ? null : {};
  setReplayToken(token);
  const firstStep = selection.round < 0 ? 0 : slider.valueAsNumber + 1;
  for (let step = firstStep; token && replayToken === token; step++) {
    await Promise.all([selectStep(step), sleep(REPLAY_MS)]);
    if (selection.round < 0) setReplayToken(null);
  }
};

// After a reload, restore the selection, unless another run has replaced the store.
const names = [...xSelect.options].map(({ value }) => value);
if (history.state?.round <= frame.round && history.state.pair.every((name) => names.includes(name))) {
  updateSelection(history.state);
} else {
  renderFrame();
}
history.replaceState(null, "");
while (isLive) {
  await sleep(POLL_MS);
  if (!document.hidden) await refreshFrame();
}
