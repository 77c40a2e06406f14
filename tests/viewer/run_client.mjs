// Runs a scripted session through the JavaScript client, and prints the result as JSON.
import { readFileSync } from "node:fs";
import { GestureStream } from "../../gestures/viewer/web/client.mjs";
import { driveVrm } from "../../serve_apps/javascript/vrm.mjs";

const { server, model, options, steps, wav, avatars = [] } = JSON.parse(readFileSync(0));
const pcm = readFileSync(wav).subarray(44);
const stream = new GestureStream(server, model, options);
const result = { frames: [], close_codes: [], sampled_poses: [], avatars: [] };
stream.addEventListener("frames", ({ detail: { utterance, first, poses } }) =>
  poses.forEach((pose, index) => result.frames.push([utterance, first + index, ...pose])),
);
stream.addEventListener("reconnecting", ({ detail }) => result.close_codes.push(detail.code));

// A step calls one of these actions, or else the stream's method of that name.
const actions = {
  sendPackets(packetBytes, start = 0, end = pcm.length) {
    for (let offset = start; offset < end; offset += packetBytes)
      stream.sendAudio(pcm.subarray(offset, Math.min(offset + packetBytes, end)));
  },
  waitForError: () =>
    new Promise((_, reject) => stream.addEventListener("error", ({ detail }) => reject(detail))),
  sendFlush: () => void stream.flush(),
  poseAt: (...args) => result.sampled_poses.push([...stream.poseAt(...args)]),
};
try {
  for (const [name, ...args] of steps) await (actions[name] ?? stream[name]).apply(stream, args);
} catch ({ message, code }) {
  result.error = { message, code };
}
stream.close();

for (const file of avatars) {
  const { GLTFLoader } =
    await import("../js/node_modules/three/examples/jsm/loaders/GLTFLoader.js");
  const { VRMLoaderPlugin, VRMUtils } =
    await import("../js/node_modules/@pixiv/three-vrm/lib/three-vrm.module.js");
  const loader = new GLTFLoader().register((parser) => new VRMLoaderPlugin(parser));
  const { vrm } = (await loader.parseAsync(new Uint8Array(readFileSync(file)).buffer, "")).userData;
  VRMUtils.rotateVRM0(vrm);
  const setPose = driveVrm(vrm, stream.info);
  const positions = {};
  for (const [, , ...pose] of result.frames) {
    setPose(Float32Array.from(pose));
    vrm.update(0);
    for (const [bone, { node }] of Object.entries(vrm.humanoid.rawHumanBones)) {
      (positions[bone] ??= []).push(node.getWorldPosition(node.position.clone()).toArray());
    }
  }
  result.avatars.push(positions);
}
console.log(JSON.stringify(result));
