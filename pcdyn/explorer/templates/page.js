// The explorer's client. page.html defines `settings` and `presets` just before it.
//
// `settings` is the one record of the controls. A control only changes that record, and `catchUp`
// asks the server for content until the plots agree with it. One request runs at a time, so a
// dragged slider builds up no queue.

const SLOW_REPLY_MS = 700; // After this long, the page says that it is waiting.
const TIMEOUT_MS = 60_000;
const RETRY_MS = 500;
const BOKEH_POLL_MS = 10;
const SLIDER_DIGITS = 3;

const byId = id => document.getElementById(id);
const selectAll = selector => [...document.querySelectorAll(selector)];
const sleep = ms => new Promise(resolve => setTimeout(resolve, ms));

const sliders = selectAll("[type=range]");
const rivalButtons = selectAll("[type=radio]");
const status = byId("status");

let answeredQuery = null; // The settings for which content, or an error, last came.
let isCatchingUp = false;
let wantsMatch = false; // Whether the rival's sliders are still to be matched to the mass.

// Controls

/** Where a slider stands for a value. A logarithmic one stands at the value's exponent. */
function positionOf(slider, value) {
  return "logarithmic" in slider.dataset ? Math.log10(value) : value;
}

/** The rounded value for where a slider stands. */
function valueOf(slider) {
  const position = Number(slider.value);
  const value = "logarithmic" in slider.dataset ? 10 ** position : position;
  return Number(value.toPrecision(SLIDER_DIGITS));
}

/** Change some settings, and bring the controls and the plots into line with them. */
function change(values) {
  Object.assign(settings, values);
  showSettings();
  catchUp();
}

/** As `change`, and then set the rival's sliders to look most like the model with mass. */
function changeAndMatch(values) {
  wantsMatch = true;
  change(values);
}

function showSettings() {
  for (const slider of sliders) {
    const value = settings[slider.id];
    slider.value = positionOf(slider, value);
    byId(`${slider.id}-value`).textContent = value;
    // A screen reader would otherwise read out the position, which may be an exponent.
    slider.ariaValueNow = value;
    slider.ariaValueText = value;
  }
  for (const button of rivalButtons) {
    button.checked = button.value === settings.rival;
  }
  for (const panel of selectAll("[data-rival]")) {
    panel.hidden = panel.dataset.rival !== settings.rival;
  }
  byId("copied").textContent = "";
}

async function copyProgram() {
  try {
    await navigator.clipboard.writeText(byId("code").textContent);
    byId("copied").textContent = "Copied.";
  } catch {
    byId("copied").textContent = "The browser refused. Select the text, and copy it.";
  }
}

// The server

function currentQuery() {
  return new URLSearchParams(settings).toString();
}

/** Ask the server until no match is wanted, and the plots are those of the current settings. */
async function catchUp() {
  if (isCatchingUp) return; // The loop that is running will see the change.
  isCatchingUp = true;

  let problem = "";
  while (wantsMatch || currentQuery() !== answeredQuery) {
    const query = currentQuery();
    const isMatch = wantsMatch;
    wantsMatch = false; // A click during the request sets it again.

    const answer = await ask(isMatch ? `matched?${query}` : `content?${query}`);
    if (answer === null) {
      if (isMatch) wantsMatch = true;
      status.textContent = "No connection to pcdyn explore, so the plots are out of date. Trying again…";
      await sleep(RETRY_MS);
      continue;
    }

    // An error counts as an answer, since asking again would only repeat it.
    if (!isMatch) answeredQuery = query;
    problem = "";
    if (answer.error) {
      problem = `The plots are out of date. ${answer.error}`;
    } else if (isMatch) {
      change(answer);
    } else {
      await draw(answer);
    }
  }

  status.textContent = problem;
  isCatchingUp = false;
}

/** The server's JSON, which is `{error}` if it refused or failed. Null if it cannot be reached. */
async function ask(address) {
  const timer = setTimeout(sayComputing, SLOW_REPLY_MS);
  try {
    const reply = await fetch(address, {signal: AbortSignal.timeout(TIMEOUT_MS)});
    if (reply.status === 500) return {error: "The terminal shows the cause."};
    return await reply.json();
  } catch {
    return null;
  } finally {
    clearTimeout(timer);
  }
}

function sayComputing() {
  if (!status.textContent) {
    status.textContent = "Computing… A model's first use takes some seconds to compile.";
  }
}

// Plots

/** Show what `content` in content.py sent. */
async function draw({sources, texts}) {
  // The first answer can come before Bokeh has built the plots.
  while (!Bokeh.documents[0]) await sleep(BOKEH_POLL_MS);

  for (const [name, columns] of Object.entries(sources)) {
    fillSource(Bokeh.documents[0].get_model_by_name(name), columns);
  }
  for (const [id, text] of Object.entries(texts)) {
    byId(id).textContent = text;
  }
  status.textContent = "";
}

/** Replace a source's data. Columns that were not sent, as with no rival, draw nothing. */
function fillSource(source, encodedColumns) {
  const sent = {};
  for (const [name, encoded] of Object.entries(encodedColumns)) {
    sent[name] = decodeFloats(encoded);
  }

  const length = Object.values(sent)[0].length;
  const blank = new Float32Array(length).fill(NaN);
  const data = {};
  for (const name of source.columns()) {
    data[name] = sent[name] ?? blank;
  }
  source.data = data;
}

function decodeFloats(base64) {
  const characters = atob(base64);
  const bytes = new Uint8Array(characters.length);
  for (let i = 0; i < characters.length; i++) {
    bytes[i] = characters.charCodeAt(i);
  }
  return new Float32Array(bytes.buffer);
}

// Start

for (const slider of sliders) {
  slider.min = positionOf(slider, Number(slider.ariaValueMin));
  slider.max = positionOf(slider, Number(slider.ariaValueMax));
  slider.oninput = () => change({[slider.id]: valueOf(slider)});
}
for (const button of rivalButtons) {
  button.onchange = () => changeAndMatch({rival: button.value});
}
for (const button of selectAll("[data-match]")) {
  button.onclick = () => changeAndMatch({});
}
for (const button of selectAll("[data-preset]")) {
  const preset = presets[button.dataset.preset];
  button.onclick = () => changeAndMatch({...preset, rival: settings.rival});
}
byId("copy").onclick = copyProgram;
change({});
