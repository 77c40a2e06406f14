// Streams 16 kHz, 16-bit mono PCM from standard input, and prints one JSON line per frame.
//
//   ffmpeg -i talk.wav -f s16le -ac 1 -ar 16000 - | node stream.mjs http://127.0.0.1:8000 live
import { GestureStream } from "../../gestures/viewer/web/client.mjs";

const [server, model] = process.argv.slice(2);
const stream = new GestureStream(server, model, { rate: 16000, key: process.env.GESTURES_API_KEY });
stream.addEventListener("frames", ({ detail: { first, poses } }) => {
  poses.forEach((pose, index) =>
    console.log(JSON.stringify({ time: (first + index) / stream.info.fps, pose: [...pose] })),
  );
});
stream.addEventListener("reconnecting", ({ detail }) =>
  console.error(`reconnecting after code ${detail.code}`),
);
stream.addEventListener("error", ({ detail }) => {
  console.error(detail.message);
  process.exit(1);
});

for await (const pcm of process.stdin) stream.sendAudio(pcm);
await stream.flush();
stream.close();
