// Captures the browser's microphone as packets of 16-bit PCM.

const PACKETIZER_SOURCE = `registerProcessor("packetizer", class extends AudioWorkletProcessor {
  packet = new Int16Array(Math.round(0.04 * sampleRate));
  sampleCount = 0;
  process([[samples = []]]) {
    for (const sample of samples) {
      this.packet[this.sampleCount++] = 32767 * Math.max(-1, Math.min(sample, 1));
      if (this.sampleCount === this.packet.length) {
        this.port.postMessage(this.packet);
        this.sampleCount = 0;
      }
    }
    return true;
  }
});`;

/**
 * Resolves to `{ rate, listen(onPacket), seconds(), close() }`. Each packet is an Int16Array of
 * 40 ms. `seconds()` returns the duration captured since `listen` was called.
 */
export async function openMicrophone() {
  if (!navigator.mediaDevices)
    throw new Error("Browsers allow the microphone only on localhost or over HTTPS.");
  // The models use loudness as a cue for emphasis, and automatic gain control would flatten it.
  const mediaStream = await navigator.mediaDevices.getUserMedia({
    audio: { autoGainControl: false },
  });
  const context = new AudioContext();
  const moduleUrl = URL.createObjectURL(new Blob([PACKETIZER_SOURCE], { type: "text/javascript" }));
  await context.audioWorklet.addModule(moduleUrl);
  URL.revokeObjectURL(moduleUrl);
  const nodeOptions = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const packetizer = new AudioWorkletNode(context, "packetizer", nodeOptions);
  const source = context.createMediaStreamSource(mediaStream);
  let capturedSeconds = 0;
  let lastPacketTime = performance.now();
  return {
    rate: context.sampleRate,
    listen(onPacket) {
      packetizer.port.onmessage = ({ data }) => {
        capturedSeconds += data.length / context.sampleRate;
        lastPacketTime = performance.now();
        onPacket(data);
      };
      source.connect(packetizer);
    },
    seconds: () => capturedSeconds + Math.min((performance.now() - lastPacketTime) / 1000, 0.04),
    close() {
      packetizer.port.onmessage = null;
      for (const track of mediaStream.getTracks()) track.stop();
      context.close();
    },
  };
}

/** Returns a mono WAV File of the Int16Array `packets`, with a sample rate of `rate` Hz. */
export function createWavFile(packets, rate, name) {
  const byteCount = packets.reduce((sum, packet) => sum + packet.byteLength, 0);
  const packUint32 = (...values) => Uint32Array.from(values);
  const formatChunk = packUint32(16, 0x10001, rate, 2 * rate, 0x100002);
  const header = [
    "RIFF",
    packUint32(36 + byteCount),
    "WAVEfmt ",
    formatChunk,
    "data",
    packUint32(byteCount),
  ];
  return new File([...header, ...packets], name, { type: "audio/wav" });
}
