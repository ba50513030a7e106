// Serves in_node.py: each line asks for one call, with its tensors in base64.
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const model = await (await import(pathToFileURL(process.argv[2]))).default();

function mapped(tensors, change) {
  return Object.fromEntries(Object.entries(tensors).map(([name, x]) => [name, change(x)]));
}

function decoded({ type, bytes, dims }) {
  return { data: new globalThis[type](new Uint8Array(Buffer.from(bytes, "base64")).buffer), dims };
}

function encoded({ data, dims }) {
  return { type: data.constructor.name, bytes: Buffer.from(data.buffer).toString("base64"), dims };
}

for await (const line of createInterface({ input: process.stdin })) {
  const { verb, feeds, seed } = JSON.parse(line);
  try {
    const results = model[verb](seed === null ? mapped(feeds, decoded) : BigInt(seed));
    console.log(JSON.stringify({ results: mapped(results ?? {}, encoded) }));
  } catch (error) {
    console.log(JSON.stringify({ error: `${error}` }));
  }
}
