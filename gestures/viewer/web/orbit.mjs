// Camera controls: converts drag, pinch and wheel events to yaw, pitch, zoom and pan.

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

export class OrbitControls {
  #pointers = new Map();

  constructor(element, onChange) {
    this.reset();
    const addListener = (type, handler) =>
      element.addEventListener(type, (event) => handler(event) !== false && onChange(), {
        passive: false,
      });
    addListener("pointerdown", (event) => {
      element.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, event);
    });
    addListener("lostpointercapture", (event) => this.#pointers.delete(event.pointerId));
    addListener("pointermove", (event) => this.#handlePointerMove(event, element.clientHeight));
    addListener("wheel", (event) => {
      event.preventDefault();
      this.#applyZoom(Math.exp(-clamp(event.deltaY, -100, 100) / 500));
    });
    addListener("dblclick", () => this.reset());
    addListener("contextmenu", (event) => event.preventDefault());
  }

  reset() {
    Object.assign(this, { yaw: 0, pitch: 0, zoom: 1, panX: 0, panY: 0 });
  }

  #applyZoom(factor) {
    this.zoom = clamp(this.zoom * factor, 0.5, 12);
  }

  #handlePointerMove(event, height) {
    const previousEvent = this.#pointers.get(event.pointerId);
    if (!previousEvent) return false;
    this.#pointers.set(event.pointerId, event);
    const deltaX = (event.clientX - previousEvent.clientX) / height;
    const deltaY = (event.clientY - previousEvent.clientY) / height;
    const otherPointer = [...this.#pointers.values()].find((pointer) => pointer !== event);
    if (otherPointer) {
      const getPinchDistance = ({ clientX, clientY }) =>
        Math.hypot(clientX - otherPointer.clientX, clientY - otherPointer.clientY) + 1;
      this.#applyZoom(getPinchDistance(event) / getPinchDistance(previousEvent));
    }
    if (otherPointer || event.shiftKey || event.buttons > 1) {
      const panSpeed = (otherPointer ? 1.25 : 2.5) / this.zoom;
      this.panX -= panSpeed * deltaX;
      this.panY += panSpeed * deltaY;
    } else {
      this.yaw -= 5 * deltaX;
      this.pitch = clamp(this.pitch + 3 * deltaY, -0.35, 1.3);
    }
  }
}
