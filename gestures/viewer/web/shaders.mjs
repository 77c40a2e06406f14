// `eye` is the camera position, and the columns of `cameraAxes` are its right, up and back vectors.
// `focalLength` is the projection scale in X and Y.
const SHADER_HEADER = `#version 300 es
precision highp float;
uniform vec3 eye;
uniform mat3 cameraAxes;
uniform vec2 focalLength;
`;

export const MESH_SHADERS = [
  `${SHADER_HEADER}
uniform highp sampler2D jointMatrices;
uniform float cameraDistance;
in vec3 vertices, normals, colors;
in vec4 joints, weights;
out vec3 normal, color;
void main() {
  mat3x4 skinMatrix = mat3x4(0);
  for (int influence = 0; influence < 4; influence++)
    for (int row = 0; row < 3; row++)
      skinMatrix[row] +=
        weights[influence] * texelFetch(jointMatrices, ivec2(row, joints[influence]), 0);
  vec3 viewPosition = (vec4(vertices, 1) * skinMatrix - eye) * cameraAxes;
  normal = vec4(normals, 0) * skinMatrix * cameraAxes;
  color = colors;
  float depth = -viewPosition.z;
  gl_Position = vec4(viewPosition.xy * focalLength, depth - 0.2 * cameraDistance, depth);
}`,
  `${SHADER_HEADER}
uniform sampler2D lightMap;
in vec3 normal, color;
out vec4 fragColor;
void main() {
  float mapSize = float(textureSize(lightMap, 0).x);
  vec4 lighting = texture(lightMap, 0.5 + normalize(normal).xy * (0.5 - 0.5 / mapSize));
  fragColor = vec4(color * lighting.rgb + lighting.a, 1);
}`,
];

export const BACKGROUND_SHADERS = [
  `${SHADER_HEADER}
out vec2 clipPosition;
void main() {
  clipPosition = vec2(gl_VertexID == 1 ? 3 : -1, gl_VertexID == 2 ? 3 : -1);
  gl_Position = vec4(clipPosition, 0, 1);
}`,
  `${SHADER_HEADER}
uniform vec3 backgroundColor, glowColor, floorColor, floorCenter;
uniform vec2 footPositions[2];
uniform float floorScale;
in vec2 clipPosition;
out vec4 fragColor;
float computeFalloff(vec2 offset) {
  float falloff = max(1.0 - dot(offset, offset), 0.0);
  return falloff * falloff;
}
void main() {
  float glow = computeFalloff(clipPosition * vec2(focalLength.y / focalLength.x, 1) / 2.0);
  vec3 color = mix(backgroundColor, glowColor, glow);
  vec3 ray = cameraAxes * vec3(clipPosition / focalLength, -1);
  float hitDistance = (floorCenter.y - eye.y) / ray.y;
  if (floorScale > 0.0 && hitDistance > 0.0) {
    vec2 hitPoint = (eye + hitDistance * ray).xz;
    float floorWeight = computeFalloff((hitPoint - floorCenter.xz) / (1.2 * floorScale));
    color = mix(color, floorColor, floorWeight);
    for (int foot = 0; foot < 2; foot++)
      color *= 1.0 - 0.5 * computeFalloff((hitPoint - footPositions[foot]) / (0.34 * floorScale));
  }
  // Dither, because the low-contrast gradient would otherwise show banding.
  float noise = fract(dot(gl_FragCoord.xy, vec2(0.7549, 0.5698))) - 0.5;
  fragColor = vec4(color + noise / 255.0, 1);
}`,
];
