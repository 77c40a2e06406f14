// The playground's file inputs, which are set by the file picker or by drag and drop.
import { getElement } from "./player.mjs";

const TRANSCRIPT_PATTERN = /\.(textgrid|jsonl?|tsv|csv|srt|vtt|txt|lab)$/i;
const CHARACTER_PATTERN = /\.(glb|gltf|vrm|bvh)$/i;

/** The current File of each input, keyed by the input's id. */
export const selectedFiles = { audio: undefined, transcript: undefined, target: undefined };
const placeholders = {};

export function setFile(inputId, file) {
  const dropZone = getElement(inputId).closest(".drop-zone");
  placeholders[inputId] ??= dropZone.querySelector("b").textContent;
  selectedFiles[inputId] = file;
  dropZone.querySelector("b").textContent = file?.name ?? placeholders[inputId];
  dropZone.querySelector("button").hidden = !file;
  getElement(inputId).value = ""; // Selecting the same file again must fire a change event.
}

/** Calls `onChange` with the ids of the inputs that the user has set or cleared. */
export function watchFileInputs(onChange) {
  const updateFiles = (files) => {
    // A transcript is valid for one recording only, so replacing the audio clears it.
    if ("audio" in files && selectedFiles.audio) setFile("transcript", undefined);
    for (const [inputId, file] of Object.entries(files)) setFile(inputId, file);
    onChange(Object.keys(files));
  };
  for (const inputId of Object.keys(selectedFiles)) {
    const input = getElement(inputId);
    input.onchange = () => input.files.length && updateFiles({ [inputId]: input.files[0] });
    input.closest(".drop-zone").querySelector("button").onclick = () =>
      updateFiles({ [inputId]: undefined });
  }
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      event.preventDefault();
      document.body.classList.toggle("dragging", type === "dragover");
    });
  }
  addEventListener("drop", ({ dataTransfer, target }) => {
    const files = [...dataTransfer.files];
    const dropTargetId =
      files.length === 1 && target.closest(".drop-zone")?.querySelector("input").id;
    const getInputId = ({ name }) =>
      TRANSCRIPT_PATTERN.test(name)
        ? "transcript"
        : CHARACTER_PATTERN.test(name)
          ? "target"
          : dropTargetId || "audio";
    if (files.length)
      updateFiles(Object.fromEntries(files.map((file) => [getInputId(file), file])));
  });
}
