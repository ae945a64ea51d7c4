// A client of federation.proto, for contracts whose functions take and give strings.

import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const PROTO = new URL("../../src/fedcontract/deploy/federation.proto", import.meta.url);
const PASSING = [grpc.status.UNAVAILABLE, grpc.status.RESOURCE_EXHAUSTED];
const DTYPE_STR = 1;
const ELEMENT_BYTES = [0, 0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 8, 16]; // By DType.
const CHUNK_BYTES = 2 ** 20;
const PAUSE_MS = 250;

// Serves `functions`, by name, until the server's run is over. Each maps the parts of its argument
// to those of its result. A `str` is a Buffer, and a `str[?]` an array of them.
export async function serve(address, id, functions) {
  const definition = protoLoader.loadSync(fileURLToPath(PROTO), {
    defaults: true,
    longs: Number,
    oneofs: true,
  });
  const { Federation } = grpc.loadPackageDefinition(definition).fedcontract.federation;
  const stub = new Federation(address, grpc.credentials.createInsecure());
  const metadata = new grpc.Metadata();
  metadata.set("fedcontract-protocol", "1");
  metadata.set("fedcontract-client-bin", Buffer.from(id));

  async function fetch(task) {
    const chunks = await stub.Fetch({ task: task.id }, metadata).toArray();
    return Buffer.concat(chunks.map((chunk) => chunk.data));
  }

  function submit(head, payload) {
    return new Promise((resolve, reject) => {
      const pieces = stub.Submit(metadata, (error, receipt) =>
        error ? reject(error) : resolve(receipt),
      );
      pieces.write({ head: { ...head, payloadBytes: payload.length } });
      for (let at = 0; at < payload.length; at += CHUNK_BYTES) {
        pieces.write({ data: payload.subarray(at, at + CHUNK_BYTES) });
      }
      pieces.end();
    });
  }

  async function take(task) {
    const given = task.payloadBytes ? await persist(() => fetch(task)) : Buffer.alloc(0);
    const head = { task: task.id };
    let answer = Buffer.alloc(0);
    try {
      answer = work(task, given, functions);
    } catch (error) {
      head.failure = { type: error.name, message: error.message };
    }
    const { reason } = await persist(() => submit(head, answer));
    if (head.failure || reason) console.error(reason || head.failure.message);
  }

  async function listen() {
    for await (const notice of stub.Listen({}, metadata)) {
      if (notice.kind === "dismissal" || notice.kind === "replacement") return true;
      if (notice.kind !== "task") continue;
      await take(notice.task).catch((error) => {
        if (error.code !== grpc.status.NOT_FOUND) throw error; // Otherwise the task is over.
      });
    }
    return false;
  }

  try {
    while (!(await persist(listen))) await sleep(PAUSE_MS);
  } finally {
    stub.close();
  }
}

async function persist(attempt) {
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      if (!PASSING.includes(error.code)) throw error;
      await sleep(PAUSE_MS);
    }
  }
}

// The answer's payload, from the task's.
function work(task, payload, functions) {
  if (task.kind !== "work" || task.work.bindings.some(({ source }) => source !== "sent")) {
    throw new TypeError("This client has no secure sums, and no data or state to bind.");
  }
  const { down, parameters, calls, up } = task.work.exchange;
  const slots = new Map();
  const read = reader(payload);
  for (const { number } of [...down, ...parameters.flatMap(({ parts }) => parts)]) {
    slots.set(number, read());
  }
  for (const { name, inputs, outputs } of calls) {
    if (!Object.hasOwn(functions, name)) throw new TypeError(`This client has no ${name}.`);
    const results = functions[name](...inputs.map((number) => slots.get(number)));
    outputs.forEach((number, at) => slots.set(number, results[at]));
  }
  if (!up.every(({ number }) => slots.has(number))) {
    throw new TypeError("The contract has steps that this client cannot run.");
  }
  return Buffer.concat(up.flatMap(({ number }) => written(slots.get(number))));
}

// A function that gives the payload's next tensor. One of numbers, such as a seed, stays as bytes.
function reader(payload) {
  let at = 0;
  const bytes = (count) => payload.subarray(at, (at += count));
  const uint64 = () => Number(bytes(8).readBigUInt64LE());
  const string = () => bytes(uint64());
  return () => {
    const [dtype, rank] = bytes(2);
    const length = Array.from({ length: rank }, uint64).reduce((a, b) => a * b, 1);
    if (dtype !== DTYPE_STR) return bytes(length * ELEMENT_BYTES[dtype]);
    return rank ? Array.from({ length }, string) : string();
  };
}

function written(tensor) {
  const string = (bytes) => [uint64(bytes.length), bytes];
  return Array.isArray(tensor)
    ? [Buffer.of(DTYPE_STR, 1), uint64(tensor.length), ...tensor.flatMap(string)]
    : [Buffer.of(DTYPE_STR, 0), ...string(tensor)];
}

function uint64(number) {
  const bytes = Buffer.alloc(8);
  bytes.writeBigUInt64LE(BigInt(number));
  return bytes;
}
