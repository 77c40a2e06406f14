// Validates glTF files with the Khronos validator, and samples their animations with three.js.
// Reads [{file, times, avatar?}] as JSON from standard input, and prints one result per job.
import { readFileSync } from "node:fs";
import { VRMLoaderPlugin } from "@pixiv/three-vrm";
import { VRMAnimationLoaderPlugin, createVRMAnimationClip } from "@pixiv/three-vrm-animation";
import validator from "gltf-validator";
import * as THREE from "three";
import { MeshoptDecoder } from "three/addons/libs/meshopt_decoder.module.js";
import { GLTFLoader } from "three/addons/loaders/GLTFLoader.js";

globalThis.self = globalThis;
let warnings = [];
console.warn = (...args) => warnings.push(args.join(" "));

function loadGltf(file, ...plugins) {
  const loader = new GLTFLoader().setMeshoptDecoder(MeshoptDecoder);
  loader.register((parser) => {
    parser.loadTextureImage = async () => new THREE.Texture(); // Node cannot decode images.
    return { name: "no images" };
  });
  for (const Plugin of plugins) loader.register((parser) => new Plugin(parser));
  return loader.parseAsync(new Uint8Array(readFileSync(file)).buffer, "");
}

async function runJob({ file, times, avatar }) {
  warnings = [];
  const { issues } = await validator.validateBytes(new Uint8Array(readFileSync(file)));
  const getIssues = (severity) =>
    issues.messages
      .filter((issue) => issue.severity === severity)
      .map((issue) => `${issue.code} ${issue.pointer}`);
  const gltf = await loadGltf(file, VRMAnimationLoaderPlugin);
  const target = avatar ? await loadGltf(avatar, VRMLoaderPlugin) : gltf;
  const vrm = target.userData.vrm;
  const clip = vrm
    ? createVRMAnimationClip(gltf.userData.vrmAnimations[0], vrm)
    : gltf.animations[0];
  const nodes = await target.parser.getDependencies("node");

  function captureState() {
    vrm?.humanoid.update();
    target.scene.updateMatrixWorld(true);
    const box = new THREE.Box3().setFromObject(target.scene, true);
    return {
      positions: nodes.map((node) => node.getWorldPosition(new THREE.Vector3()).toArray()),
      box: box.isEmpty() ? null : [box.min.toArray(), box.max.toArray()],
    };
  }

  const rest = captureState();
  const mixer = new THREE.AnimationMixer(target.scene);
  const action = clip && mixer.clipAction(clip);
  if (action) action.play().paused = true;
  const frames = times.map((time) => {
    action.time = time;
    mixer.update(0);
    return captureState();
  });
  return {
    errors: getIssues(0),
    validatorWarnings: getIssues(1),
    warnings,
    names: target.parser.json.nodes.map((node) => node.name),
    seconds: clip?.duration,
    rest,
    frames,
  };
}

const results = [];
for (const job of JSON.parse(readFileSync(0, "utf8"))) results.push(await runJob(job));
process.stdout.write(JSON.stringify(results));
