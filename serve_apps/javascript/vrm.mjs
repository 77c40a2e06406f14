// Applies poses to a three-vrm avatar. The stream must be opened with `bones: "vrm"`.

/** Returns a function that applies one pose. Call `vrm.update` after each call to it. */
export function driveVrm(vrm, { joints, rest }) {
  const nodes = joints.map(({ name }) => vrm.humanoid.getNormalizedBoneNode(name));
  const sign = vrm.meta.metaVersion === "0" ? -1 : 1; // VRM 0.x avatars face -Z.
  const restHipsPosition = vrm.humanoid.normalizedRestPose.hips.position;
  const scale = restHipsPosition[1] / joints[0].offset[1];
  const Quaternion = nodes[0].quaternion.constructor;
  const rotations = joints.map(() => new Quaternion());

  return (pose) => {
    joints.forEach(({ parent }, joint) => {
      const [x, y, z, w] = pose.subarray(3 + 4 * joint, 7 + 4 * joint);
      rotations[joint].set(sign * x, y, sign * z, w);
      // If the avatar lacks the parent bone (often upperChest), fold its rotation into the child.
      if (parent >= 0 && !nodes[parent]) rotations[joint].premultiply(rotations[parent]);
      nodes[joint]?.quaternion.copy(rotations[joint]);
    });
    // Apply the root's horizontal offset from the rest pose, so the avatar keeps its own position.
    nodes[0].position.set(
      restHipsPosition[0] + sign * scale * (pose[0] - rest[0]),
      scale * pose[1],
      restHipsPosition[2] + sign * scale * (pose[2] - rest[2]),
    );
  };
}
