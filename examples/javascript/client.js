// Fits a line to its own points, as a client of server.py: node client.js ADDRESS ID POINTS.json
// docs/reference/flower-details.md has the three parts of a message: tensors, fields and attachments.

import { readFileSync } from "node:fs";

import { serve } from "./federation.js";

const [address, id, file] = process.argv.slice(2);
if (!file) {
  console.error("Usage: node client.js ADDRESS ID POINTS.json");
  process.exit(2);
}
const points = JSON.parse(readFileSync(file, "utf8"));
const mean = (term) => points.reduce((sum, point) => sum + term(point), 0) / points.length;

function fit([npy], fields) {
  const rate = JSON.parse(fields).config.learning_rate;
  const [slope, offset] = lineIn(npy);
  const error = ([x, y]) => slope * x + offset - y;
  const line = [slope - rate * mean((p) => 2 * error(p) * p[0]), offset - rate * 2 * mean(error)];
  return reply([withLine(npy, line)], { tensor_type: "numpy.ndarray" });
}

function evaluate([npy]) {
  const [slope, offset] = lineIn(npy);
  return reply([], { loss: mean(([x, y]) => (slope * x + offset - y) ** 2) });
}

function reply(tensors, own) {
  const status = { code: 0, message: "Success" };
  const fields = { status, num_examples: points.length, metrics: {}, ...own };
  return [tensors, Buffer.from(JSON.stringify(fields)), []];
}

// The model is one float64[2]. Its .npy file is a header, and then those 16 bytes.
function lineIn(npy) {
  if (!npy?.includes("'descr': '<f8'") || !npy.includes("'shape': (2,)")) {
    throw new TypeError("Expected a model of one float64[2].");
  }
  return [npy.readDoubleLE(npy.length - 16), npy.readDoubleLE(npy.length - 8)];
}

function withLine(npy, [slope, offset]) {
  const copy = Buffer.from(npy);
  copy.writeDoubleLE(slope, copy.length - 16);
  copy.writeDoubleLE(offset, copy.length - 8);
  return copy;
}

await serve(address, id, { "flower.fit": fit, "flower.evaluate": evaluate });
