// Renders one skinned mesh and its background with WebGL 2.
import { computeSkinning } from "./scene.mjs";
import { BACKGROUND_SHADERS, MESH_SHADERS } from "./shaders.mjs";

export class Renderer {
  #gl;
  #scene;
  #programs;

  constructor(canvas, scene) {
    this.#gl = canvas.getContext("webgl2", { alpha: false });
    if (!this.#gl) throw new Error("This browser has no WebGL 2, so it cannot show the figure.");
    this.#scene = scene;
    this.#createResources();
    // The context can be lost when the system sleeps or runs low on memory.
    canvas.addEventListener("webglcontextlost", (event) => event.preventDefault());
    canvas.addEventListener("webglcontextrestored", () => this.#createResources());
  }

  #createResources() {
    const gl = this.#gl;
    const { mesh, lightMap } = this.#scene;
    this.#programs = [BACKGROUND_SHADERS, MESH_SHADERS].map((sources) => {
      const program = gl.createProgram();
      [gl.VERTEX_SHADER, gl.FRAGMENT_SHADER].forEach((shaderType, index) => {
        const shader = gl.createShader(shaderType);
        gl.shaderSource(shader, sources[index]);
        gl.compileShader(shader);
        gl.attachShader(program, shader);
      });
      gl.linkProgram(program);
      if (!gl.getProgramParameter(program, gl.LINK_STATUS))
        throw new Error(gl.getProgramInfoLog(program));
      return program;
    });
    for (const [name, size, type, normalized] of [
      ["vertices", 3, gl.FLOAT, false],
      ["normals", 3, gl.BYTE, true],
      ["colors", 3, gl.UNSIGNED_BYTE, true],
      ["joints", 4, gl.UNSIGNED_SHORT, false],
      ["weights", 4, gl.FLOAT, false],
    ]) {
      const location = gl.getAttribLocation(this.#programs[1], name);
      gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
      gl.bufferData(gl.ARRAY_BUFFER, mesh[name], gl.STATIC_DRAW);
      gl.enableVertexAttribArray(location);
      gl.vertexAttribPointer(location, size, type, normalized, 0, 0);
    }
    gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
    gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, mesh.faces, gl.STATIC_DRAW);

    const mapSize = Math.sqrt(lightMap.length / 4);
    this.#createTexture(0, gl.RGBA8, mapSize, mapSize, gl.LINEAR);
    this.#createTexture(1, gl.RGBA32F, 3, this.#scene.joints.length, gl.NEAREST);
    gl.activeTexture(gl.TEXTURE0);
    gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, 0, mapSize, mapSize, gl.RGBA, gl.UNSIGNED_BYTE, lightMap);
    gl.activeTexture(gl.TEXTURE1);
    gl.enable(gl.CULL_FACE);
  }

  #createTexture(unit, format, width, height, filter) {
    const gl = this.#gl;
    gl.activeTexture(gl.TEXTURE0 + unit);
    gl.bindTexture(gl.TEXTURE_2D, gl.createTexture());
    gl.texStorage2D(gl.TEXTURE_2D, 1, format, width, height);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, filter);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, filter);
  }

  /** `rig.joints` and `rig.translating` define the layout of `pose`. */
  render(rig, pose, orbit) {
    const gl = this.#gl;
    const { canvas } = gl;
    const { bounds, style, mesh } = this.#scene;
    const width = Math.round(canvas.clientWidth * devicePixelRatio);
    const height = Math.round(canvas.clientHeight * devicePixelRatio);
    if (!width || !height) return;
    if (canvas.width !== width || canvas.height !== height)
      Object.assign(canvas, { width, height });
    gl.viewport(0, 0, width, height);

    const yaw = bounds.heading + style.yaw + orbit.yaw;
    const pitch = style.pitch + orbit.pitch;
    const right = [Math.cos(yaw), 0, -Math.sin(yaw)];
    const up = [
      -Math.sin(yaw) * Math.sin(pitch),
      Math.cos(pitch),
      -Math.cos(yaw) * Math.sin(pitch),
    ];
    const back = [
      Math.sin(yaw) * Math.cos(pitch),
      Math.sin(pitch),
      Math.cos(yaw) * Math.cos(pitch),
    ];
    const halfExtent =
      Math.max(bounds.half_height * style.margin, (bounds.half_width * height) / width) /
      orbit.zoom;
    // Raise the camera as it zooms in, so that it frames the hands and head instead of the hips.
    const heightOffset =
      Math.max(bounds.half_height - halfExtent / style.margin, 0) * Math.min(1, 2.2 / orbit.zoom) -
      0.05 * halfExtent;
    const eye = bounds.center.map(
      (value, axis) =>
        value +
        (axis === 1 ? heightOffset : 0) +
        halfExtent * style.focal_length * back[axis] +
        bounds.half_height * (orbit.panX * right[axis] + orbit.panY * up[axis]),
    );
    const useProgram = (program) => {
      const getUniform = (name) => gl.getUniformLocation(program, name);
      gl.useProgram(program);
      gl.uniform3fv(getUniform("eye"), eye);
      gl.uniformMatrix3fv(getUniform("cameraAxes"), false, [...right, ...up, ...back]);
      gl.uniform2f(
        getUniform("focalLength"),
        (style.focal_length * height) / width,
        style.focal_length,
      );
      return getUniform;
    };

    const { matrices, positions } = computeSkinning(this.#scene, rig, pose);
    let getUniform = useProgram(this.#programs[0]);
    gl.uniform3fv(getUniform("backgroundColor"), style.background_color);
    gl.uniform3fv(getUniform("glowColor"), style.glow_color);
    gl.uniform3fv(getUniform("floorColor"), style.floor_color);
    gl.uniform3f(
      getUniform("floorCenter"),
      bounds.center[0],
      bounds.center[1] - bounds.half_height,
      bounds.center[2],
    );
    gl.uniform1f(getUniform("floorScale"), bounds.foot_joints.length && bounds.half_height);
    if (bounds.foot_joints.length)
      gl.uniform2fv(
        getUniform("footPositions"),
        bounds.foot_joints.flatMap((joint) => [positions[joint][0], positions[joint][2]]),
      );
    gl.disable(gl.DEPTH_TEST);
    gl.drawArrays(gl.TRIANGLES, 0, 3);

    getUniform = useProgram(this.#programs[1]);
    gl.uniform1i(getUniform("jointMatrices"), 1);
    gl.uniform1f(getUniform("cameraDistance"), halfExtent * style.focal_length);
    gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, 0, 3, rig.joints.length, gl.RGBA, gl.FLOAT, matrices);
    gl.enable(gl.DEPTH_TEST);
    gl.clear(gl.DEPTH_BUFFER_BIT);
    gl.drawElements(gl.TRIANGLES, mesh.faces.length, gl.UNSIGNED_INT, 0);
  }

  /** Releases the WebGL context, because browsers limit the number of active contexts. */
  dispose() {
    this.#gl.getExtension("WEBGL_lose_context")?.loseContext();
  }
}
