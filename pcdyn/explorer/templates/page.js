// `settings` is the one record of the controls. The plots are fetched until they agree with it.
const byId = id => document.getElementById(id);
const all = selector => [...document.querySelectorAll(selector)];
const pause = ms => new Promise(wake => setTimeout(wake, ms));
const sliders = all("[type=range]"), radios = all("[type=radio]"), status = byId("status");
const position = (slider, value) => "logarithmic" in slider.dataset ? Math.log10(value) : value;
let drawn = null, isBusy = false, wantsMatch = false;

function change(values) {
  Object.assign(settings, values);
  for (const slider of sliders) {
    const value = settings[slider.id];
    slider.value = position(slider, value);
    slider.ariaValueNow = slider.ariaValueText = byId(`${slider.id}-value`).textContent = value;
  }
  for (const radio of radios) radio.checked = radio.value == settings.rival;
  for (const panel of all("[data-rival]")) panel.hidden = panel.dataset.rival != settings.rival;
  byId("copied").textContent = "";
  catchUp();
}

async function catchUp() {
  if (isBusy) return;
  isBusy = true;
  let problem = "";
  for (let query; (query = String(new URLSearchParams(settings))) != drawn || wantsMatch; ) {
    const isMatch = wantsMatch;
    wantsMatch = false;
    const answer = await ask(`${isMatch ? "matched" : "content"}?${query}`);
    if (answer == null) {
      wantsMatch ||= isMatch;
      status.textContent = "No connection to pcdyn explore, so the plots are out of date. Trying again…";
      await pause(500);
      continue;
    }
    problem = answer.error ? `The plots are out of date. ${answer.error}` : "";
    if (!isMatch) drawn = query;
    if (!problem) isMatch ? change(answer) : await draw(answer);
  }
  status.textContent = problem;
  isBusy = false;
}

async function ask(address) {
  const waiting = "Computing… A model's first use takes some seconds to compile.";
  const slow = setTimeout(() => status.textContent ||= waiting, 700);
  try {
    const reply = await fetch(address, {signal: AbortSignal.timeout(60_000)});
    return reply.status == 500 ? {error: "The terminal shows the cause."} : await reply.json();
  } catch {
    return null;
  } finally {
    clearTimeout(slow);
  }
}

async function draw({sources, texts}) {
  while (!Bokeh.documents[0]) await pause(10);
  for (const [name, columns] of Object.entries(sources)) {
    const source = Bokeh.documents[0].get_model_by_name(name), data = {};
    for (const [key, text] of Object.entries(columns)) data[key] = floats(text);
    const absent = new Float32Array(Object.values(data)[0].length).fill(NaN);
    source.data = Object.fromEntries(source.columns().map(key => [key, data[key] ?? absent]));
  }
  for (const [id, text] of Object.entries(texts)) byId(id).textContent = text;
  status.textContent = "";
}

function floats(base64) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Float32Array(bytes.buffer);
}

function changeAndMatch(values) {
  wantsMatch = true;
  change(values);
}

for (const slider of sliders) {
  [slider.min, slider.max] = [slider.ariaValueMin, slider.ariaValueMax].map(x => position(slider, +x));
  slider.oninput = () => {
    const value = "logarithmic" in slider.dataset ? 10 ** slider.value : +slider.value;
    change({[slider.id]: +value.toPrecision(3)});
  };
}
for (const radio of radios) radio.onchange = () => changeAndMatch({rival: radio.value});
for (const button of all("[data-match]")) button.onclick = () => changeAndMatch({});
for (const button of all("[data-preset]"))
  button.onclick = () => changeAndMatch({...presets[button.dataset.preset], rival: settings.rival});
byId("copy").onclick = () => navigator.clipboard.writeText(byId("code").textContent).then(
  () => byId("copied").textContent = "Copied.",
  () => byId("copied").textContent = "The browser refused. Select the text, and copy it.",
);
change({});
