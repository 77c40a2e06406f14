// Plays one or more scenes side by side, with one camera, one clock and one set of controls.
import { blendPoses } from "./client.mjs";
import { OrbitControls, clamp } from "./orbit.mjs";
import { Renderer } from "./renderer.mjs";
import { getFramePose } from "./scene.mjs";

export const getElement = (id) => document.getElementById(id);

/** Creates an element. `textContent` is never parsed as HTML. */
export const createElement = (tag, textContent = "", properties = {}) =>
  Object.assign(document.createElement(tag), { textContent }, properties);

export const formatTime = (seconds) => {
  const tenths = Math.floor(seconds * 10 + 1e-3);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
};

export class Player {
  #views = [];
  #audio = getElement("player").appendChild(createElement("audio", "", { id: "audio-track" }));
  #orbit = new OrbitControls(getElement("views"), () => this.#requestRender());
  #scene; // The first view's scene, which provides the audio and the captions.
  #poseSource; // See `setPoseSource`.
  #time = 0;
  #isPlaying = false;
  #lastTickTime = 0;
  #isRenderPending = false;
  #caption;

  constructor() {
    new ResizeObserver(() => this.#requestRender()).observe(getElement("views"));
    getElement("views").addEventListener("webglcontextrestored", () => this.#requestRender(), true);
    getElement("play").onclick = () => this.setPlaying(!this.#isPlaying);
    getElement("seek-bar").oninput = ({ target }) => this.seek(target.valueAsNumber);
    getElement("speed").onchange = ({ target }) => {
      this.#audio.defaultPlaybackRate = this.#audio.playbackRate = Number(target.value);
    };
    this.#bindToggle("loop", (isPressed) => (this.#audio.loop = isPressed));
    this.#bindToggle("mute", (isPressed) => (this.#audio.muted = isPressed));
    this.#bindToggle("close-up", (isPressed) =>
      Object.assign(this.#orbit, { zoom: isPressed ? 1.8 : 1, panX: 0, panY: 0 }),
    );
    // Headphone buttons and media keys can also pause or resume the audio element.
    this.#audio.onplay = this.#audio.onpause = () =>
      this.#scene?.audio && this.#updatePlayState(!this.#audio.paused);
    addEventListener("keydown", (event) => this.#handleKeyDown(event));
  }

  /** Shows each scene in its own view. If `isPlayable` is false, playback is disabled. */
  setScenes(scenes, isPlayable = true) {
    this.setPlaying(false);
    for (const { renderer } of this.#views) renderer.dispose();
    this.#views = [];
    getElement("views").replaceChildren();
    // Use the same floor height and scale in every view, so that the scenes are comparable.
    const [maxHalfHeight, maxHalfWidth] = ["half_height", "half_width"].map((key) =>
      Math.max(...scenes.map(({ bounds }) => bounds[key])),
    );
    this.#views = scenes.map((scene) => {
      scene.bounds.center[1] += maxHalfHeight - scene.bounds.half_height;
      Object.assign(scene.bounds, { half_height: maxHalfHeight, half_width: maxHalfWidth });
      const view = getElement("views").appendChild(createElement("figure"));
      const canvas = view.appendChild(createElement("canvas"));
      view.append(createElement("figcaption", scene.title));
      return { scene, renderer: new Renderer(canvas, scene) };
    });
    this.#scene = isPlayable ? scenes[0] : undefined;
    this.#poseSource = undefined;
    URL.revokeObjectURL(this.#audio.src);
    if (this.#scene?.audio) this.#audio.src = URL.createObjectURL(this.#scene.audio);
    getElement("controls").inert = !isPlayable;
    getElement("mute").hidden = isPlayable && !this.#scene.audio;
    getElement("seek-bar").max = this.#scene?.duration ?? 1;
    getElement("duration").value = formatTime(this.#scene?.duration ?? 0);
    this.seek(0);
  }

  /**
   * Overrides the scenes' poses until the next `setScenes`. `poseSource` maps a view index to
   * `{ rig, pose }`.
   */
  setPoseSource(poseSource) {
    this.#poseSource = poseSource;
    this.#requestRender();
  }

  setPlaying(isPlaying) {
    if (isPlaying && this.#time >= this.#scene.duration - 0.05) this.seek(0);
    this.#updatePlayState(isPlaying);
    if (!isPlaying) this.#audio.pause();
    else if (this.#scene.audio)
      this.#audio.play().catch(() => this.#updatePlayState(!this.#audio.paused));
  }

  seek(time) {
    this.#time = clamp(time, 0, this.#scene?.duration ?? 0);
    if (this.#scene?.audio) this.#audio.currentTime = this.#time;
    this.#requestRender();
  }

  showStatus(text, isError = false) {
    Object.assign(getElement("status"), {
      textContent: text,
      hidden: !text,
      className: isError ? "error" : "",
    });
  }

  #updatePlayState(isPlaying) {
    this.#isPlaying = isPlaying;
    this.#lastTickTime = performance.now();
    getElement("play").ariaLabel = isPlaying ? "Pause" : "Play";
    this.#requestRender();
  }

  #bindToggle(id, onToggle) {
    getElement(id).onclick = () => {
      const isPressed = getElement(id).getAttribute("aria-pressed") !== "true";
      getElement(id).setAttribute("aria-pressed", isPressed);
      onToggle(isPressed);
      this.#requestRender();
    };
  }

  #handleKeyDown(event) {
    const hasOtherFocus = event.target !== document.body && event.target !== getElement("seek-bar");
    const isButtonShortcut = event.target.matches("#controls button") && event.key !== " ";
    const hasModifier = event.altKey || event.ctrlKey || event.metaKey;
    if (!this.#scene || (hasOtherFocus && !isButtonShortcut) || hasModifier) return;
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const { fps } = this.#scene;
    if (event.key === " ") this.setPlaying(!this.#isPlaying);
    else if (step && event.shiftKey) this.seek(this.#time + 5 * step);
    else if (step) {
      this.setPlaying(false);
      this.seek((Math.round(this.#time * fps) + step) / fps);
    } else return;
    event.preventDefault();
  }

  #requestRender() {
    if (this.#isRenderPending) return;
    this.#isRenderPending = true;
    requestAnimationFrame(() => {
      this.#isRenderPending = false;
      if (this.#isPlaying) this.#advanceTime();
      this.#renderFrame();
      if (this.#isPlaying || this.#poseSource) this.#requestRender();
    });
  }

  /** Uses the audio element as the clock if the scene has audio, so that motion cannot drift. */
  #advanceTime() {
    const { duration, audio } = this.#scene;
    const now = performance.now();
    const clockTime = this.#time + ((now - this.#lastTickTime) / 1000) * getElement("speed").value;
    this.#lastTickTime = now;
    this.#time = Math.min(
      audio ? this.#audio.currentTime : this.#audio.loop ? clockTime % duration : clockTime,
      duration,
    );
    if (!audio && this.#time === duration) this.setPlaying(false);
  }

  #renderFrame() {
    const time = this.#time;
    this.#views.forEach(({ scene, renderer }, viewIndex) => {
      const framePosition = time * scene.fps;
      const previousPose = getFramePose(scene, Math.floor(framePosition));
      const nextPose = getFramePose(scene, Math.ceil(framePosition));
      const { rig, pose } = this.#poseSource?.(viewIndex) ?? {
        rig: scene,
        pose: blendPoses(previousPose, nextPose, framePosition % 1, 3 * scene.translating.length),
      };
      renderer.render(rig, pose, this.#orbit);
    });
    getElement("seek-bar").value = time;
    getElement("seek-bar").style.setProperty("--progress", time / getElement("seek-bar").max);
    getElement("current-time").value = formatTime(time);

    const caption = this.#scene?.captions.find(({ start, end }) => start <= time && time < end);
    const words = caption?.words ?? [];
    if (caption !== this.#caption) {
      getElement("caption").replaceChildren(
        ...words.map(([text]) => createElement("span", `${text} `)),
      );
    }
    this.#caption = caption;
    words.forEach(([, start, end], index) => {
      getElement("caption").children[index].classList.toggle("active", start <= time && time < end);
    });
  }
}
