// One engine of webassembly.py, in a process of its own. It prints the outputs of a short stream,
// and then, for each line that it reads, the median seconds of a call over one turn.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const TURN_MILLISECONDS = 1000;
const [engine, file, caseFile] = process.argv.slice(2);
const { chunks, first, state, constants } = JSON.parse(readFileSync(caseFile, "utf8"));

async function open() {
  if (engine === "roulade") {
    const model = await (await import(pathToFileURL(file))).default();
    const tensor = ({ data, dims }) => ({ data: new Float32Array(data), dims });
    return { tensor, fixed: {}, run: model.run };
  }
  const ort = await import("onnxruntime-web");
  Object.assign(ort.env.wasm, { numThreads: 1, simd: true });
  const options = { executionProviders: ["wasm"], logSeverityLevel: 3 };
  const session = await ort.InferenceSession.create(readFileSync(file), options);
  const tensor = ({ data, dims }) => new ort.Tensor(new Float32Array(data), dims);
  const fixed = mapped(constants, (n) => new ort.Tensor("int64", [BigInt(n)], []));
  return { tensor, fixed, run: (feeds) => session.run(feeds) };
}

function mapped(object, change) {
  return Object.fromEntries(Object.entries(object).map(([name, x]) => [name, change(x)]));
}

const { tensor, fixed, run } = await open();
const inputs = chunks.map((chunk) => mapped(chunk, tensor));
const feeds = { ...fixed, ...mapped(first, tensor) };
let calls = 0;

// The state passes through JavaScript for both engines, and both are awaited.
async function step() {
  const results = await run(Object.assign(feeds, inputs[calls++ % inputs.length]));
  for (const name in state) feeds[name] = results[state[name]];
  return results;
}

const outputs = [];
while (calls < inputs.length) outputs.push(mapped(await step(), ({ data }) => [...data]));
console.log(JSON.stringify(outputs));

for await (const _ of createInterface({ input: process.stdin })) {
  const times = [];
  for (const end = performance.now() + TURN_MILLISECONDS; performance.now() < end; ) {
    const start = performance.now();
    await step();
    times.push(performance.now() - start);
  }
  console.log(times.sort((a, b) => a - b)[times.length >> 1] / 1000);
}
