// The entry point of the HTML page that `generate` and `convert` write.
import { Player } from "./player.mjs";
import { decodeScene, readPageData } from "./scene.mjs";

const player = new Player();
try {
  player.setScenes([await decodeScene(readPageData(document))]);
} catch (error) {
  player.showStatus(error.message, true);
}
