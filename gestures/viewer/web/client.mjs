// A WebSocket client for the gestures server, for browsers and Node. It has no dependencies, so
// this file can be copied by itself. See docs/javascript.md.

const BYTES_PER_SAMPLE = { s16: 2, f32: 4, mulaw: 1 };
const MAX_PACKET_BYTES = 1 << 16;
// The flow-control window: audio sent but not yet covered by frames. Servers limit their backlog.
const MAX_IN_FLIGHT_BYTES = 8 << 20;
const HANDSHAKE_TIMEOUT_SECONDS = 30;
const PING_INTERVAL_SECONDS = 60;
const CLOSE_ABNORMAL = 1006;
const CLOSE_SERVICE_RESTART = 1012;
const isFatalCloseCode = (code) => code === 1009 || (code >= 4400 && code < 4500 && code !== 4408);

/**
 * Interpolates from pose `from` (`weight` 0) to pose `to` (`weight` 1). A pose holds position
 * coordinates up to index `rotationOffset`, followed by quaternions.
 */
export function blendPoses(from, to, weight, rotationOffset = 3) {
  const pose = from.map((value, index) => value + (to[index] - value) * weight);
  for (let offset = rotationOffset; offset < pose.length; offset += 4) {
    const [a, b] = [from.subarray(offset, offset + 4), to.subarray(offset, offset + 4)];
    // q and -q are the same rotation. Choose the sign that gives the shorter arc.
    const sign = a.reduce((sum, value, index) => sum + value * b[index], 0) < 0 ? -1 : 1;
    const quaternion = a.map((value, index) => value + (sign * b[index] - value) * weight);
    const norm = Math.hypot(...quaternion);
    pose.set(
      quaternion.map((value) => value / norm),
      offset,
    );
  }
  return pose;
}

/**
 * Sends speech and receives poses. After a disconnection, it reconnects and resumes from the last
 * pose that it received.
 *
 * Each event has a `detail`: "frames" ({ utterance, first, poses }), "end", "interrupted",
 * "reconnecting" ({ code }) and "error" (an Error, after which the stream is closed).
 */
export class GestureStream extends EventTarget {
  /** The server's `ready` message. Undefined until it is received. */
  info;
  /** A promise that resolves to `info`. */
  ready;
  /** The index of the utterance that `sendAudio` appends to. */
  utterance = 0;

  #url;
  #startOptions;
  #reconnectTimeout;
  #bufferSeconds;
  #socket;
  #timer;
  #closeReason; // An Error, set when the stream closes.
  #failureCount = 0;
  #failureStartTime;
  #readyTime; // When `ready` arrived. Connected time does not count toward `reconnectTimeout`.
  #resolvers = new Map(); // Keyed by utterance index, or "ready".
  #audioOffset = 0; // Bytes submitted for the current utterance.
  #lastAudioUtterance = 0; // The index of the latest utterance that has audio.
  #replayBuffer = []; // Items to resend on reconnection: { utterance, offset, audio | message }.
  #sendQueue = []; // The tail of #replayBuffer that is blocked by MAX_IN_FLIGHT_BYTES.
  #inFlightBytes = 0;
  #pendingInterrupt; // Set until the last frame of the transition to the rest pose arrives.
  #resumePoint = { utterance: 0, frame: 0 }; // The next expected frame.
  #lastPose;
  #poseBuffers = new Map(); // Keyed by utterance index: { firstFrame, poses }.
  #jitter = { delay: 0, audioSeconds: 0 }; // The state of `livePose`.

  /**
   * `server` is an http or ws URL. The options are the fields of the `start` message, plus
   * `reconnectTimeout` (seconds of failed reconnection attempts before the "error" event) and
   * `memory` (seconds of poses to buffer).
   */
  constructor(server, model, { reconnectTimeout = 120, memory = 600, ...start } = {}) {
    super();
    const baseUrl = new URL(server).href.replace(/^http/, "ws").replace(/\/*$/, "/");
    this.#url = `${baseUrl}v1/models/${encodeURIComponent(model)}/stream`;
    this.#startOptions = { ...start, rate: start.rate ?? 16000, encoding: start.encoding ?? "s16" };
    this.#reconnectTimeout = reconnectTimeout;
    this.#bufferSeconds = memory;
    this.#lastPose = start.pose;
    this.ready = this.#createPromise("ready");
    this.#openSocket();
  }

  /** Sends mono PCM in the stream's encoding. `pcm` is an ArrayBuffer or any view of one. */
  sendAudio(pcm) {
    const bytes = ArrayBuffer.isView(pcm)
      ? new Uint8Array(pcm.buffer, pcm.byteOffset, pcm.byteLength)
      : new Uint8Array(pcm);
    for (let offset = 0; offset < bytes.length; offset += MAX_PACKET_BYTES) {
      // Copy the bytes, because callers may reuse their buffer.
      const audio = bytes.slice(offset, offset + MAX_PACKET_BYTES);
      this.#enqueueItem({ audio });
      this.#audioOffset += audio.length;
      this.#lastAudioUtterance = this.utterance;
    }
  }

  /** Sends `[[word, start, end], ...]`, in seconds from the start of the utterance. */
  sendWords(words) {
    this.#enqueueItem({ message: { type: "words", words } });
  }

  /**
   * Sends `[[text, start, end], ...]`, in seconds from the next audio to be sent. The text may be
   * split at any character.
   */
  sendText(pieces) {
    this.#enqueueItem({ message: { type: "text", pieces } });
  }

  /** Ends the utterance. Resolves when its last frame arrives, or when it is interrupted. */
  flush() {
    this.#enqueueItem({ message: { type: "flush" } });
    this.#audioOffset = 0;
    return this.#createPromise(this.utterance++);
  }

  /**
   * Discards all frames after `time` seconds of `utterance`, and requests a transition from that
   * pose to the rest pose. By default the transition starts at the last pose.
   */
  interrupt(time = Infinity, utterance = this.#lastAudioUtterance) {
    if (this.#closeReason) throw this.#closeReason;
    // Send a buffered frame, so that the transition starts from the displayed pose.
    const buffer = this.#poseBuffers.get(utterance);
    const frame = buffer ? Math.floor(this.#getFramePosition(buffer, time) + 1e-6) : 0;
    const pose = buffer ? buffer.poses[frame - buffer.firstFrame] : this.#lastPose;
    const message = {
      type: "interrupt",
      utterance,
      time: buffer ? frame / this.info.fps : 0,
      pose: pose && [...pose],
    };
    this.#pendingInterrupt = { message, lastUtterance: this.utterance++ };
    this.#resumePoint = { utterance: this.utterance, frame: 0 };
    [this.#replayBuffer, this.#sendQueue, this.#inFlightBytes, this.#audioOffset] = [[], [], 0, 0];
    this.#sendItem({ message });
  }

  /** Returns the pose at `time` seconds, clamped to the buffered range. Undefined until `ready`. */
  poseAt(time, utterance = this.#lastAudioUtterance) {
    const buffer = this.#poseBuffers.get(utterance);
    if (!buffer) return this.info && Float32Array.from(this.#lastPose ?? this.info.rest);
    const index = this.#getFramePosition(buffer, time) - buffer.firstFrame;
    return blendPoses(buffer.poses[Math.floor(index)], buffer.poses[Math.ceil(index)], index % 1);
  }

  /** Returns the latest pose that plays smoothly after `audioSeconds` of live audio were sent. */
  livePose(audioSeconds) {
    const buffer = this.#poseBuffers.get(this.#lastAudioUtterance);
    if (!buffer) return this.poseAt(0);
    const targetTime = audioSeconds - this.info.lookahead;
    const lag = targetTime - this.#getFramePosition(buffer, Infinity) / this.info.fps;
    // Late frames raise the delay immediately. It then decays with a time constant of 5 s.
    const elapsed = Math.abs(audioSeconds - this.#jitter.audioSeconds);
    const decayedDelay = this.#jitter.delay * Math.exp(-elapsed / 5);
    this.#jitter = { delay: Math.min(Math.max(decayedDelay, lag), 1), audioSeconds };
    return this.poseAt(targetTime - this.#jitter.delay);
  }

  close() {
    this.#closeStream(new Error("the stream is closed"));
  }

  /** Converts `time` in seconds to a fractional frame index, clamped to the buffered range. */
  #getFramePosition({ firstFrame, poses }, time) {
    return Math.min(Math.max(time * this.info.fps, firstFrame), firstFrame + poses.length - 1);
  }

  #createPromise(key) {
    const { promise, ...resolvers } = Promise.withResolvers();
    this.#resolvers.set(key, resolvers);
    // Prevent an unhandled rejection. A caller that does not await gets the "error" event.
    promise.catch(() => {});
    return promise;
  }

  #resolvePromise(key, value) {
    this.#resolvers.get(key)?.resolve(value);
    this.#resolvers.delete(key);
  }

  #emitEvent(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }

  #enqueueItem(item) {
    if (this.#closeReason) throw this.#closeReason;
    this.#replayBuffer.push({ ...item, utterance: this.utterance, offset: this.#audioOffset });
    this.#sendQueue.push(item);
    this.#drainSendQueue();
  }

  #drainSendQueue() {
    if (this.#socket?.readyState !== WebSocket.OPEN) return;
    let sentCount = 0;
    for (const item of this.#sendQueue) {
      if (this.#inFlightBytes >= MAX_IN_FLIGHT_BYTES) break;
      this.#sendItem(item);
      this.#inFlightBytes += item.audio?.length ?? 0;
      sentCount++;
    }
    this.#sendQueue.splice(0, sentCount);
  }

  #sendItem({ audio, message }) {
    if (this.#socket?.readyState === WebSocket.OPEN)
      this.#socket.send(audio ?? JSON.stringify(message));
  }

  #openSocket() {
    const socket = (this.#socket = new WebSocket(this.#url));
    let serverError;
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.#resumeSession();
    socket.onmessage = ({ data }) => {
      const message = typeof data === "string" ? JSON.parse(data) : { type: "frames", data };
      if (message.type === "error") serverError = message;
      else this.#handleMessage(message);
    };
    // Some Node versions report a failed handshake with an error event and no close event.
    socket.onerror = socket.onclose = ({ code = CLOSE_ABNORMAL, reason }) =>
      this.#handleDisconnect(serverError?.code ?? code, serverError?.detail ?? reason);
    this.#timer = setTimeout(
      () => this.#handleDisconnect(CLOSE_ABNORMAL),
      1000 * HANDSHAKE_TIMEOUT_SECONDS,
    );
  }

  #resumeSession() {
    const startPoint = this.#pendingInterrupt
      ? { utterance: this.#pendingInterrupt.lastUtterance, frame: 0 }
      : this.#resumePoint;
    const pose = this.#lastPose && [...this.#lastPose];
    this.#sendItem({ message: { ...this.#startOptions, ...startPoint, type: "start", pose } });
    if (this.#pendingInterrupt) this.#sendItem(this.#pendingInterrupt);
    const items = this.#replayBuffer.map((item) => this.#getPendingPart(item)).filter(Boolean);
    const isPriority = (item) =>
      item.utterance === this.#resumePoint.utterance && item.message?.type === "words";
    this.#sendQueue = [...items.filter(isPriority), ...items.filter((item) => !isPriority(item))];
    this.#inFlightBytes = 0;
    this.#drainSendQueue();
  }

  /** Returns the part of `item` that no received frame covers, or a falsy value if none. */
  #getPendingPart(item) {
    const { utterance, frame } = this.#resumePoint;
    if (item.utterance < utterance) return undefined;
    if (item.utterance > utterance || !frame) return item;
    const { rate, encoding } = this.#startOptions;
    const resumeTime = frame / this.info.fps;
    const resumeOffset = Math.floor((frame * rate) / this.info.fps) * BYTES_PER_SAMPLE[encoding];
    const { audio, message, offset } = item;
    if (audio)
      return (
        offset + audio.length > resumeOffset && {
          ...item,
          audio: audio.subarray(Math.max(resumeOffset - offset, 0)),
        }
      );
    if (message.type === "words")
      return message.words.some(([, , end]) => end > resumeTime) && item;
    if (message.type === "flush" || offset >= resumeOffset) return item;
    const startTime = offset / BYTES_PER_SAMPLE[encoding] / rate;
    const isPending = message.pieces?.some(([, , end]) => startTime + end > resumeTime);
    return isPending && { ...item, message: { ...message, at: startTime } };
  }

  #handleMessage(message) {
    const { type, utterance } = message;
    // `ready` does not reset #failureCount, because a server can fail after every handshake.
    if (type === "ready") this.#readyTime = Date.now();
    else this.#failureCount = 0;
    if (type === "frames") return this.#storeFrames(message.data);
    if (type === "ready") {
      clearTimeout(this.#timer);
      this.#timer = setInterval(
        () => this.#sendItem({ message: { type: "ping" } }),
        1000 * PING_INTERVAL_SECONDS,
      );
      this.#resolvePromise("ready", (this.info = message));
    } else if (type === "interrupted") {
      for (const [index, { firstFrame, poses }] of this.#poseBuffers) {
        if (index === utterance) poses.splice(Math.max(message.frame - firstFrame, 0));
        if (index > utterance || !poses.length) this.#poseBuffers.delete(index);
      }
      if (this.#pendingInterrupt) this.#pendingInterrupt.isAcknowledged = true;
    } else if (type === "end") {
      const endsInterrupt = this.#pendingInterrupt?.isAcknowledged;
      const lastUtterance = endsInterrupt ? this.#pendingInterrupt.lastUtterance : utterance;
      if (endsInterrupt) this.#pendingInterrupt = undefined;
      if (utterance === this.#resumePoint.utterance) this.#advanceResumePoint(utterance + 1, 0);
      for (const key of [...this.#resolvers.keys()])
        if (key <= lastUtterance) this.#resolvePromise(key, message);
    }
    this.#emitEvent(type, message);
  }

  #storeFrames(data) {
    const [utterance, firstFrame, frameCount] = new Uint32Array(data, 0, 3);
    if (!frameCount) return;
    const poseLength = this.info.rest.length;
    const poses = Array.from(
      { length: frameCount },
      (_, index) => new Float32Array(data, 12 + 4 * poseLength * index, poseLength),
    );
    const buffer = this.#poseBuffers.get(utterance);
    if (buffer && buffer.firstFrame + buffer.poses.length === firstFrame)
      for (const pose of poses) buffer.poses.push(pose);
    else this.#poseBuffers.set(utterance, { firstFrame, poses: [...poses] });
    this.#lastPose = poses.at(-1);
    if (utterance === this.#resumePoint.utterance)
      this.#advanceResumePoint(utterance, firstFrame + frameCount);
    this.#evictOldPoses();
    this.#emitEvent("frames", { utterance, first: firstFrame, poses });
  }

  #advanceResumePoint(utterance, frame) {
    this.#resumePoint = { utterance, frame };
    // #replayBuffer can hold an hour of audio, so scan only up to the first pending audio item.
    const isPending = (item) => this.#getPendingPart(item);
    const pendingIndex = this.#replayBuffer.findIndex((item) => item.audio && isPending(item));
    const prefix = this.#replayBuffer.slice(0, pendingIndex < 0 ? Infinity : pendingIndex);
    this.#replayBuffer.splice(0, prefix.length, ...prefix.filter(isPending));
    for (const { audio } of prefix) this.#inFlightBytes -= audio?.length ?? 0;
    this.#drainSendQueue();
  }

  #evictOldPoses() {
    let excessCount = -Math.ceil(this.#bufferSeconds * this.info.fps);
    for (const { poses } of this.#poseBuffers.values()) excessCount += poses.length;
    for (const [utterance, buffer] of this.#poseBuffers) {
      if (excessCount <= 0) break;
      const evictedCount = buffer.poses.splice(0, excessCount).length;
      buffer.firstFrame += evictedCount;
      excessCount -= evictedCount;
      if (!buffer.poses.length) this.#poseBuffers.delete(utterance);
    }
  }

  #handleDisconnect(code, detail) {
    this.#closeSocket();
    if (!this.#failureCount) this.#failureStartTime = Date.now();
    else if (this.#readyTime) this.#failureStartTime += Date.now() - this.#readyTime;
    this.#readyTime = undefined;
    const hasTimedOut = Date.now() - this.#failureStartTime >= 1000 * this.#reconnectTimeout;
    if (isFatalCloseCode(code) || hasTimedOut) {
      const message = detail || `cannot reach ${this.#url} (code ${code})`;
      const error = Object.assign(new Error(message), { code });
      this.#closeStream(error);
      return this.#emitEvent("error", error);
    }
    // Exponential backoff with jitter, so that a failed replica's clients do not retry together.
    const backoffMs = Math.min(250 * 2 ** this.#failureCount, 4000) * (0.5 + Math.random() / 2);
    this.#timer = setTimeout(
      () => this.#openSocket(),
      code === CLOSE_SERVICE_RESTART && !this.#failureCount ? 0 : backoffMs,
    );
    this.#failureCount++;
    this.#emitEvent("reconnecting", { code });
  }

  #closeSocket() {
    clearTimeout(this.#timer);
    const socket = this.#socket;
    this.#socket = undefined;
    if (!socket) return;
    socket.onopen = socket.onmessage = socket.onerror = socket.onclose = null;
    socket.close();
  }

  #closeStream(reason) {
    this.#closeReason ??= reason;
    this.#closeSocket();
    for (const { reject } of this.#resolvers.values()) reject(this.#closeReason);
    this.#resolvers.clear();
    [this.#replayBuffer, this.#sendQueue] = [[], []];
  }
}
