// Decodes the scene data that page.py embeds, and computes poses and skinning matrices from it.

const decodeBase64 = (base64) => {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
};

async function unpackArray(base64, ArrayType) {
  const stream = new Blob([decodeBase64(base64)])
    .stream()
    .pipeThrough(new DecompressionStream("deflate"));
  return new ArrayType(await new Response(stream).arrayBuffer());
}

export const readPageData = (page) => JSON.parse(page.getElementById("data").textContent);

export async function decodeScene(data) {
  const arrayTypes = {
    vertices: Float32Array,
    normals: Int8Array,
    faces: Uint32Array,
    colors: Uint8Array,
    joints: Uint16Array,
    weights: Float32Array,
  };
  const mesh = {};
  for (const [name, ArrayType] of Object.entries(arrayTypes))
    mesh[name] = await unpackArray(data.mesh[name], ArrayType);
  return {
    ...data,
    mesh,
    duration: data.frame_count / data.fps,
    rotations: await unpackArray(data.rotations, Int16Array),
    translations: await unpackArray(data.translations, Float32Array),
    lightMap: await unpackArray(data.style.light_map, Uint8Array),
    audio: data.audio && new Blob([decodeBase64(data.audio)], { type: "audio/mpeg" }),
  };
}

/** Returns the positions of the `translating` joints, followed by every joint's quaternion. */
export function getFramePose(scene, frame) {
  const rotationOffset = 3 * scene.translating.length;
  const pose = new Float32Array(rotationOffset + 4 * scene.joints.length);
  frame = Math.min(frame, scene.frame_count - 1);
  for (let index = 0; index < pose.length; index++) {
    pose[index] =
      index < rotationOffset
        ? scene.translations[index * scene.frame_count + frame]
        : scene.rotations[(index - rotationOffset) * scene.frame_count + frame] / 32767;
  }
  return pose;
}

/**
 * Returns `matrices`, a row-major 3 × 4 transform per joint from the mesh's bind pose to `pose`,
 * and the joints' world `positions`.
 */
export function computeSkinning(scene, { joints, translating }, pose) {
  const matrices = new Float32Array(12 * joints.length);
  const restPositions = [];
  const positions = [];
  // Returns component `axis` of a vector rotated by `joint`'s world rotation (identity for -1).
  const rotateVector = (joint, axis, [x, y, z]) => {
    if (joint < 0) return [x, y, z][axis];
    const row = 12 * joint + 4 * axis;
    return matrices[row] * x + matrices[row + 1] * y + matrices[row + 2] * z;
  };
  joints.forEach(({ parent, offset }, joint) => {
    const index = translating.indexOf(joint);
    const translation = index < 0 ? offset : pose.subarray(3 * index, 3 * index + 3);
    const rotationOffset = 3 * translating.length + 4 * joint;
    const [x, y, z, w] = pose.subarray(rotationOffset, rotationOffset + 4);
    const rotationColumns = [
      [1 - 2 * (y * y + z * z), 2 * (x * y + z * w), 2 * (x * z - y * w)],
      [2 * (x * y - z * w), 1 - 2 * (x * x + z * z), 2 * (y * z + x * w)],
      [2 * (x * z + y * w), 2 * (y * z - x * w), 1 - 2 * (x * x + y * y)],
    ];
    restPositions[joint] = scene.joints[joint].offset.map(
      (value, axis) => value + (restPositions[parent]?.[axis] ?? 0),
    );
    positions[joint] = offset.map(
      (_, axis) => rotateVector(parent, axis, translation) + (positions[parent]?.[axis] ?? 0),
    );
    for (let axis = 0; axis < 3; axis++) {
      const row = 12 * joint + 4 * axis;
      matrices.set(
        rotationColumns.map((column) => rotateVector(parent, axis, column)),
        row,
      );
      matrices[row + 3] = positions[joint][axis] - rotateVector(joint, axis, restPositions[joint]);
    }
  });
  return { matrices, positions };
}
