// The entry point of the playground, which the server returns for GET /.
import { generateMotion, generateScene, listModels, server } from "./api.mjs";
import { GestureStream } from "./client.mjs";
import { selectedFiles, setFile, watchFileInputs } from "./file_inputs.mjs";
import { createWavFile, openMicrophone } from "./microphone.mjs";
import { Player, createElement, formatTime, getElement } from "./player.mjs";
import { readPageData } from "./scene.mjs";

// For each view, the ids of its model and speaker <select> elements.
const VIEW_SELECT_IDS = [
  ["model", "speaker"],
  ["comparison-model", "comparison-speaker"],
];
const MAX_LIVE_SECONDS = 1800; // The whole recording stays in memory for replay and download.
const SILENCE = createWavFile([new Int16Array(1600)], 16000, "silence.wav");

const player = new Player();
const { formats, previews } = readPageData(document);
let models = [];
let abortController = new AbortController(); // Cancels the pending scene requests.
let stopLive; // Defined while the microphone is streaming.

/** Wraps the async function `action` so that its errors are shown in the status message. */
const withErrorDisplay = (action) => async () => {
  try {
    await action();
  } catch (error) {
    if (error.name === "AbortError") return;
    if (error.status !== 401) return player.showStatus(error.message, true);
    getElement("key-form").hidden = false;
    getElement("key").focus();
    player.showStatus(
      server.apiKey ? "That API key is wrong." : "This server needs an API key.",
      Boolean(server.apiKey),
    );
  }
};

const getViewSettings = () =>
  VIEW_SELECT_IDS.filter(([modelId]) => getElement(modelId).value).map(([modelId, speakerId]) => ({
    model: getElement(modelId).value,
    speaker: getElement(speakerId).value || undefined,
    seed: Number(getElement("seed").value),
    intensity: Number(getElement("intensity").value || 1),
    in_place: getElement("in_place").checked,
  }));

/** Generates and shows a scene for each view. Returns the requests that it sent. */
async function loadScenes(speech, statusText) {
  abortController.abort();
  const { signal } = (abortController = new AbortController());
  const requests = getViewSettings().map((settings) => ({ ...settings, ...speech }));
  getElement("download-fields").disabled = true;
  player.setPlaying(false);
  player.showStatus(statusText);
  const scenes = await Promise.all(requests.map((request) => generateScene(request, signal)));
  signal.throwIfAborted();
  requests.forEach(
    ({ model, speaker }, index) =>
      (scenes[index].title = speaker ? `${model} · ${speaker}` : model),
  );
  player.setScenes(scenes, speech.audio !== SILENCE);
  const wordNotes = scenes.map(
    ({ wordCount }, index) =>
      `${requests[index].model} used ${wordCount || "no"} word${wordCount === 1 ? "" : "s"}.`,
  );
  const notes =
    speech.audio === SILENCE ? [] : [...wordNotes, ...scenes.flatMap((scene) => scene.notes)];
  getElement("notes").replaceChildren(
    ...[...new Set(notes)].map((note) => createElement("li", note)),
  );
  return requests;
}

// Generating from 0.1 s of silence returns each model's mesh in the speaker's idle pose.
const loadIdleScenes = () => loadScenes({ audio: SILENCE }, "Loading…");

const refreshViews = withErrorDisplay(async () => {
  if (getElement("speech-fields").disabled || stopLive) return;
  const { audio, transcript } = selectedFiles;
  if (!audio) {
    await loadIdleScenes();
    return player.showStatus("Drop a recording anywhere, or speak live.");
  }
  const transcribe = getElement("transcribe").checked && !transcript;
  const requests = await loadScenes(
    { audio, transcript, transcribe },
    `Generating for ${audio.name}…`,
  );
  player.showStatus("");
  player.setPlaying(true);
  const buttons = requests.map((request, index) => {
    const label = requests.length > 1 ? ["Save left", "Save right"][index] : "Download";
    return createElement("button", label, {
      className: "primary",
      onclick: withErrorDisplay(() => downloadMotion(request)),
    });
  });
  getElement("downloads").replaceChildren(...buttons);
  getElement("download-fields").disabled = false;
});

async function downloadMotion(request) {
  const format = getElement("format").value;
  const fileName = `${request.audio.name.replace(/\.[^.]*$/, "")}-${request.model}.${format}`;
  player.showStatus(`Generating ${fileName}…`);
  const target = previews.includes(format) ? undefined : selectedFiles.target;
  const response = await generateMotion({ ...request, format, target });
  const href = URL.createObjectURL(await response.blob());
  createElement("a", "", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  player.showStatus("");
}

async function startLive() {
  const microphone = await openMicrophone().catch((error) => {
    throw new Error(`The microphone cannot be used: ${error.message}`);
  });
  const requests = await loadIdleScenes().catch((error) => {
    microphone.close();
    throw error;
  });
  const { rate } = microphone;
  const streams = requests.map(
    ({ model, audio, ...settings }) =>
      new GestureStream(server.url, model, {
        ...settings,
        rate,
        key: server.apiKey || undefined,
        memory: 10,
      }),
  );
  const packets = [];
  const reconnectingStreams = new Set();
  stopLive = (keepRecording = true) => {
    stopLive = undefined;
    microphone.close();
    for (const stream of streams) stream.close();
    player.setPoseSource(undefined);
    updateLiveControls(false);
    if (!keepRecording || !packets.length) return;
    setFile("audio", createWavFile(packets, rate, "microphone.wav"));
    setFile("transcript", undefined);
  };
  for (const stream of streams) {
    stream.addEventListener("reconnecting", () => reconnectingStreams.add(stream));
    stream.addEventListener("frames", () => reconnectingStreams.delete(stream));
    stream.addEventListener("error", ({ detail }) => {
      stopLive();
      player.showStatus(detail.message, true);
    });
  }
  microphone.listen((packet) => {
    packets.push(packet);
    for (const stream of streams) stream.sendAudio(packet);
    const peak = packet.reduce((maximum, sample) => Math.max(maximum, sample), 0);
    getElement("microphone").style.setProperty("--level", Math.sqrt(peak / 32767));
    getElement("microphone").textContent = `Stop · ${formatTime(microphone.seconds())}`;
    player.showStatus(reconnectingStreams.size ? "Reconnecting…" : "");
    if (microphone.seconds() > MAX_LIVE_SECONDS) getElement("microphone").click();
  });
  player.setPoseSource((viewIndex) => {
    const { info } = streams[viewIndex];
    return (
      info && {
        rig: { joints: info.joints, translating: [0] },
        pose: streams[viewIndex].livePose(microphone.seconds()),
      }
    );
  });
  updateLiveControls(true);
}

function updateLiveControls(isLive) {
  getElement("model-fields").disabled = isLive;
  getElement("microphone").setAttribute("aria-pressed", isLive);
  getElement("microphone").textContent = isLive ? "Stop" : "Speak live";
}

function updateSpeakerOptions([modelId, speakerId]) {
  const speakers = models.find(({ name }) => name === getElement(modelId).value)?.speakers ?? [];
  const selectedSpeaker = getElement(speakerId).value || getElement("speaker").value;
  getElement(speakerId).replaceChildren(
    ...speakers.map((name) => new Option(name, name, false, name === selectedSpeaker)),
  );
  getElement(speakerId).hidden = !speakers.length;
}

const loadModels = withErrorDisplay(async () => {
  player.showStatus("Waiting for the models…");
  models = await listModels();
  const createOptions = () => models.map(({ name }) => new Option(name, name));
  getElement("model").replaceChildren(...createOptions());
  getElement("comparison-model").replaceChildren(
    new Option("Compare with…", ""),
    ...createOptions(),
  );
  VIEW_SELECT_IDS.forEach(updateSpeakerOptions);
  getElement("key-form").hidden = true;
  getElement("model-fields").disabled = getElement("speech-fields").disabled = false;
  await refreshViews();
});

getElement("format").append(
  ...Object.entries(formats).map(([format, label]) => new Option(label, format)),
);
getElement("format").onchange = ({ target }) =>
  (getElement("target").closest(".drop-zone").hidden = previews.includes(target.value));
getElement("model-fields").onchange = ({ target }) => {
  VIEW_SELECT_IDS.filter(([modelId]) => modelId === target.id).forEach(updateSpeakerOptions);
  refreshViews();
};
getElement("key-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", (server.apiKey = getElement("key").value.trim()));
  loadModels();
};
getElement("microphone").onclick = withErrorDisplay(async () => {
  if (stopLive) {
    stopLive();
    return refreshViews();
  }
  // Disable the inputs, so that the views cannot change during the microphone permission prompt.
  getElement("speech-fields").disabled = getElement("model-fields").disabled = true;
  await startLive().finally(() => {
    getElement("speech-fields").disabled = false;
    getElement("model-fields").disabled = Boolean(stopLive);
  });
});
watchFileInputs((inputIds) => {
  if (inputIds.includes("audio")) stopLive?.(false);
  if (inputIds.some((inputId) => inputId !== "target")) refreshViews();
});
loadModels();
