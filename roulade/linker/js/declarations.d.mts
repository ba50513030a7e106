// The types of a WebAssembly model's loader, written by Roulade.
/// <reference lib="es2022" />
/// <reference lib="esnext.disposable" />

/** Dense, in row-major order. */
export interface Tensor<Data> {
  data: Data;
  dims: readonly number[];
}

/** The tensors that last between calls. */
export interface States {
$STATES}

/** One stream. A call is synchronous, its results are the caller's, and one that fails changes nothing. */
export interface Model {
$METHODS
  readonly state: {
    /** The names of those that have a value. */
    keys(): (keyof States)[];
    has(name: string): boolean;
    /** A copy. */
    get<Name extends keyof States>(name: Name): States[Name];
    set<Name extends keyof States>(name: Name, tensor: States[Name]): void;
  };
  /** The library's description, with its methods' inputs and outputs, and its report. */
  readonly description: Readonly<Record<string, any>>;
  /** Puts the state back to its first values. */
  reset(): void;
  /** Restarts the model's random numbers, if it draws any. */
  seed(seed: number | bigint): void;
  /** An independent stream from the present state, which shares the code and the weights. */
  clone(): Model;
  /** A snapshot of all the state. */
  save(): Uint8Array;
  /** Goes on from a snapshot, which may be another stream's. */
  restore(snapshot: ArrayBuffer | ArrayBufferView): void;
  /** Frees this stream's memory now, and not when it is collected. */
  dispose(): void;
  [Symbol.dispose](): void;
}

/** What a wrong call or a damaged file throws. */
export class RouladeError extends Error {}

/**
 * @param source A URL, a path in node, a Response, bytes or a WebAssembly.Module, or a promise of
 * one. By default it is the .wasm beside this file.
 */
export default function load(source?: string | object): Promise<Model>;
