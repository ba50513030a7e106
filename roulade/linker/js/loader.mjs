// The loader of a WebAssembly model, written by Roulade. The file NAME.d.mts describes it.
// An AudioWorklet has no fetch, URL or TextDecoder, so none is used on bytes or on a Module.

const FORMAT = $FORMAT;
const ARRAYS = {
  bool: Uint8Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  float16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
};
const ALSO = { uint8: "Uint8ClampedArray", float16: "Float16Array" }; // With the same bytes.

export class RouladeError extends Error {
  name = "RouladeError";
}

export default async function load(source = new URL($FILE, import.meta.url)) {
  const { module, description, weights } = await open(await source);
  if (description.format !== FORMAT) {
    throw new RouladeError("the .wasm and the .mjs are from different versions of Roulade");
  }
  const library = new Library(await WebAssembly.instantiate(module), description, weights);
  return new Model(library, library.native.create());
}

// Files

async function open(source) {
  if (source instanceof WebAssembly.Module) {
    return { module: source, ...parts((name) => WebAssembly.Module.customSections(source, name)[0]) };
  }
  const bytes = bytesOf(source) ?? (await read(source));
  const sections = customSections(bytes);
  const found = parts((name) => sections.get(name)?.content);
  // An engine keeps all the bytes that it compiles, so it is not given the weights.
  const code = bytes.subarray(0, sections.get("roulade").start);
  try {
    return { module: await WebAssembly.compile(code), ...found };
  } catch (cause) {
    throw new RouladeError(`the model is damaged, or this engine lacks SIMD: ${cause}`, { cause });
  }
}

async function read(source) {
  if (tag(source) === "URL" || typeof source === "string") {
    const isRemote = /^(https?|data|blob):/.test(source);
    if (!isRemote && globalThis.process?.versions?.node) {
      const files = "node:fs/promises"; // A name that bundlers leave alone.
      const { readFile } = await import(/* webpackIgnore: true */ /* @vite-ignore */ files);
      return readFile(/^file:/.test(source) ? new URL(source) : source);
    }
    source = await fetch(source);
  }
  if (typeof source?.arrayBuffer !== "function") {
    const wanted = "a URL, a path, a Response, bytes or a WebAssembly.Module";
    throw new RouladeError(`expected ${wanted}, got ${tag(source)}`);
  }
  if (source.ok === false) throw new RouladeError(`cannot load ${source.url}: ${source.status}`);
  return new Uint8Array(await source.arrayBuffer());
}

function customSections(bytes) {
  if (ascii(bytes.subarray(0, 4)) !== "\0asm") throw new RouladeError("it is not a .wasm file");
  const sections = new Map();
  let at = 8;
  const number = () => {
    for (let n = 0, scale = 1; ; scale *= 128) {
      n += (bytes[at] & 127) * scale;
      if (!(bytes[at++] & 128)) return n;
    }
  };
  while (at < bytes.length) {
    const start = at++;
    const end = number() + at;
    if (!(end <= bytes.length)) throw new RouladeError("the model is damaged: it is cut short");
    if (bytes[start] === 0) {
      const content = number() + at;
      const name = ascii(bytes.subarray(at, Math.min(content, end)));
      sections.set(name, { start, content: bytes.subarray(content, end) });
    }
    at = end;
  }
  return sections;
}

function parts(section) {
  const [text, weights] = ["roulade", "roulade.weights"].map((name) => bytesOf(section(name)));
  if (!text || !weights) throw new RouladeError("it is not a whole model exported by Roulade");
  try {
    return { description: JSON.parse(ascii(text)), weights };
  } catch (cause) {
    throw new RouladeError("the model's description is damaged", { cause });
  }
}

// The instance, which a model shares with its clones. Roulade's wasm.h has its functions.

class Library {
  #buffer;
  #views;

  constructor({ exports }, description, weights) {
    if (weights.length !== exports.weight_bytes()) {
      throw new RouladeError("the model is damaged: its weights have another length");
    }
    this.native = exports;
    this.description = description;
    this.methods = description.methods.map((method, number) => new Method(this, method, number));
    this.views.uint8.set(weights, exports.weights());
    this.abandoned = new FinalizationRegistry(exports.destroy);
  }

  // Any native call may grow the memory, which empties all views of it. So none is kept elsewhere.
  get views() {
    const { buffer } = this.native.memory;
    if (buffer !== this.#buffer) {
      const views = Object.entries(ARRAYS).map(([dtype, Type]) => [dtype, new Type(buffer)]);
      const numbers = new Float64Array(buffer, this.native.numbers());
      this.#buffer = buffer;
      this.#views = { ...Object.fromEntries(views), numbers };
    }
    return this.#views;
  }

  check(context, code) {
    if (!code) return;
    const [start, bytes] = [this.native.error(context), this.views.uint8];
    throw new RouladeError(utf8(bytes.subarray(start, bytes.indexOf(0, start))));
  }
}

class Method {
  constructor(library, { name, sizes, inputs, outputs }, number) {
    Object.assign(this, { library, name, sizes, inputs, outputs, number });
    this.written = outputs.map((spec) => spec.writes).filter((k) => k !== null);
    // A copy of it has its own property for each name, even for "__proto__".
    this.blank = Object.fromEntries(outputs.map((spec) => [spec.name, null]));
  }

  call(context, feeds) {
    const { library, inputs, outputs } = this;
    const tensors = this.#tensors(feeds);
    const arrays = inputs.map((spec, k) => elements(tensors[k], spec, "input"));
    const sizes = this.#solve(tensors);
    for (const k of this.written) this.#checkApart(arrays, k);

    library.views.numbers.set(sizes);
    library.check(context, library.native.prepare(context, this.number));
    let views = library.views;
    for (let k = 0; k < inputs.length; k++) {
      views[inputs[k].dtype].set(arrays[k], views.numbers[k] / arrays[k].BYTES_PER_ELEMENT);
    }
    library.check(context, library.native.run(context));

    views = library.views;
    const results = { ...this.blank };
    let at = 0;
    for (const { name, dtype, rank, writes } of outputs) {
      const result = tensorAt(views, at, dtype, rank);
      if (writes !== null) arrays[writes].set(result.data);
      results[name] = writes === null ? result : tensors[writes];
      at += 1 + rank;
    }
    return results;
  }

  #tensors(feeds) {
    const { inputs } = this;
    const given = feeds !== null && typeof feeds === "object" ? Object.keys(feeds) : null;
    if (given?.length !== inputs.length || !inputs.every((x) => Object.hasOwn(feeds, x.name))) {
      const wanted = quoted(inputs.map((spec) => spec.name));
      const got = given && tag(feeds) === "Object" ? quoted(given) : tag(feeds);
      throw new RouladeError(`expected an object of the inputs ${wanted}, got ${got}`);
    }
    return inputs.map((spec) => feeds[spec.name]);
  }

  // The value of each symbolic size. The library checks their ranges.
  #solve(tensors) {
    const found = this.sizes.map(() => null);
    this.inputs.forEach((spec, k) => {
      const { dims } = tensors[k];
      if (dims.length !== spec.shape.length) throw misshapen("input", spec, dims);
      for (let axis = 0; axis < dims.length; axis++) {
        const wanted = spec.shape[axis];
        if (wanted === dims[axis]) continue;
        const n = typeof wanted === "number" ? NaN : (dims[axis] - wanted.offset) / wanted.scale;
        if (!Number.isInteger(n)) throw misshapen("input", spec, dims);
        if ((found[wanted.size] ??= n) !== n) {
          const earlier = `, where ${this.sizes[wanted.size].name} is ${found[wanted.size]}`;
          throw misshapen("input", spec, dims, earlier);
        }
      }
    });
    return found.map((n, k) => n ?? this.sizes[k].low);
  }

  // A model is compiled for arguments that share no memory with those that it writes to.
  #checkApart(arrays, k) {
    const end = (x) => x.byteOffset + x.byteLength;
    const own = arrays[k];
    const other = arrays.findIndex(
      (x, j) =>
        j !== k &&
        x.buffer === own.buffer &&
        Math.max(x.byteOffset, own.byteOffset) < Math.min(end(x), end(own)),
    );
    if (other < 0) return;
    const [a, b] = [k, other].map((j) => quoted(this.inputs[j].name));
    throw new RouladeError(`the model writes to input ${a}, which overlaps input ${b}: pass a copy`);
  }
}

// One stream

class Model {
  #library;
  #context;

  constructor(library, context) {
    if (!context) throw new RouladeError("there is not enough memory for the model's state");
    this.#library = library;
    this.#context = context;
    library.abandoned.register(this, context, this);
    this.description = library.description;
    this.state = new State(() => this.#open());
    library.methods.forEach(({ name }, k) => {
      const call = (feeds = {}) => this.#open().library.methods[k].call(this.#context, feeds);
      if (name) this[name] = call;
      if (!name || (name === "forward" && !Object.hasOwn(this, "run"))) this.run = call;
    });
  }

  run() {
    const names = quoted(this.description.methods.map((method) => method.name));
    throw new RouladeError(`the model has no plain call, only the methods ${names}`);
  }

  flush() {
    throw new RouladeError("flush() ends a stream, but the model was not compiled with stream=");
  }

  reset() {
    const { native, context } = this.#open();
    native.reset(context);
  }

  seed(seed) {
    const { native, context } = this.#open();
    const isWhole = typeof seed === "bigint" || Number.isSafeInteger(seed);
    if (!isWhole || seed < -(2n ** 63n) || seed >= 2n ** 64n) {
      throw new RouladeError(`a seed must be an integer of 64 bits, got ${String(seed)}`);
    }
    native.seed(context, BigInt(seed));
  }

  clone() {
    const { library, native, context } = this.#open();
    return new Model(library, native.clone(context));
  }

  save() {
    const { library, native, context } = this.#open();
    library.check(context, native.save(context));
    return tensorAt(library.views, 0, "uint8", 1).data;
  }

  restore(snapshot) {
    const { library, native, context } = this.#open();
    const bytes = bytesOf(snapshot);
    if (!bytes) throw new RouladeError(`expected the bytes of a snapshot, got ${tag(snapshot)}`);
    stage(library, context, bytes);
    library.check(context, native.restore(context, bytes.length));
  }

  dispose() {
    this.#library?.abandoned.unregister(this);
    this.#library?.native.destroy(this.#context);
    this.#library = null; // The memory goes with the last clone.
  }

  #open() {
    const library = this.#library;
    if (!library) throw new RouladeError("the model has been disposed of");
    return { library, native: library.native, context: this.#context };
  }
}

if (Symbol.dispose) Model.prototype[Symbol.dispose] = Model.prototype.dispose;

class State {
  #open;

  constructor(open) {
    this.#open = open;
  }

  keys() {
    const { library, native, context } = this.#open();
    const names = library.description.state.map((spec) => spec.name);
    return names.filter((_, k) => native.has_state(context, k));
  }

  has(name) {
    return this.keys().includes(name);
  }

  get(name) {
    const { library, native, context, place, spec } = this.#find(name);
    library.check(context, native.get_state(context, place));
    return tensorAt(library.views, 0, spec.dtype, spec.shape.length);
  }

  set(name, tensor) {
    const { library, native, context, place, spec } = this.#find(name);
    const [data, { dims }] = [elements(tensor, spec, "the state"), tensor];
    const fits = spec.shape.every((n, axis) => n === null || n === dims[axis]);
    if (!fits || dims.length !== spec.shape.length) throw misshapen("the state", spec, dims);
    stage(library, context, bytesOf(data));
    library.views.numbers.set(dims);
    library.check(context, native.set_state(context, place));
  }

  #find(name) {
    const opened = this.#open();
    const specs = opened.library.description.state;
    const names = specs.map((spec) => spec.name).filter((own) => !own.startsWith("#"));
    if (!names.includes(name)) {
      throw new RouladeError(`the state has no tensor ${quoted(name)}, only ${quoted(names)}`);
    }
    const place = specs.findIndex((spec) => spec.name === name);
    return { ...opened, place, spec: specs[place] };
  }
}

// Tensors

// A tensor's elements, once they are seen to have the right type and to fill its dims.
function elements(tensor, { name, dtype }, role) {
  const Type = ARRAYS[dtype];
  const wrong = (rule) => new RouladeError(`${role} ${quoted(name)} must ${rule}`);
  let data = tensor?.data;
  const dims = tensor?.dims;
  if (!data || !Array.isArray(dims)) throw wrong(`be { data, dims }, got ${tag(tensor)}`);
  if (!(data instanceof Type)) {
    if (!ArrayBuffer.isView(data) || ![Type.name, ALSO[dtype]].includes(tag(data))) {
      throw wrong(`have its data in a ${Type.name}, for ${dtype}, got ${tag(data)}`);
    }
    data = new Type(data.buffer, data.byteOffset, data.length);
  }
  let count = 1;
  for (const n of dims) count *= Number.isSafeInteger(n) && n >= 0 ? n : NaN;
  if (Number.isNaN(count)) throw wrong(`have whole numbers for dims, got [${dims.join(", ")}]`);
  if (count !== data.length) {
    throw wrong(`have ${count} elements, for the dims [${dims.join(", ")}], got ${data.length}`);
  }
  return data;
}

// A copy of the tensor whose address and extents the library has left among the numbers.
function tensorAt(views, at, dtype, rank) {
  const [view, dims] = [views[dtype], []];
  let count = 1;
  for (let axis = 0; axis < rank; axis++) count *= dims[axis] = views.numbers[at + 1 + axis];
  const start = views.numbers[at] / view.BYTES_PER_ELEMENT;
  return { data: view.slice(start, start + count), dims };
}

function stage(library, context, bytes) {
  library.check(context, library.native.stage(context, bytes.length));
  const { uint8, numbers } = library.views;
  uint8.set(bytes, numbers[0]);
}

function misshapen(role, { name, shape }, dims, why = "") {
  const wanted = shape.map((n) => n?.text ?? n ?? "?").join(", ");
  const got = dims.join(", ");
  return new RouladeError(`${role} ${quoted(name)} must have the dims [${wanted}], got [${got}]${why}`);
}

// Bytes and text

function bytesOf(x) {
  if (ArrayBuffer.isView(x)) return new Uint8Array(x.buffer, x.byteOffset, x.byteLength);
  return tag(x).endsWith("ArrayBuffer") ? new Uint8Array(x) : null;
}

function tag(x) {
  return Object.prototype.toString.call(x).slice(8, -1);
}

function quoted(x) {
  return typeof x === "string" || Array.isArray(x) ? JSON.stringify(x) : String(x);
}

function ascii(bytes) {
  let text = "";
  for (let at = 0; at < bytes.length; at += 4096) {
    text += String.fromCharCode.apply(null, bytes.subarray(at, at + 4096));
  }
  return text;
}

function utf8(bytes) {
  try {
    return decodeURIComponent(escape(ascii(bytes)));
  } catch {
    return ascii(bytes); // A long message was cut within a character.
  }
}
