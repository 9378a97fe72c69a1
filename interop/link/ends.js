// Starts pipeward as either end of a socket.
import { spawn } from "node:child_process";
import { scratch, until, wrap } from "../support/harness.js";
import { descendants, killAll } from "../support/processes.js";

/** @typedef {import("node:test").TestContext} TestContext */

export const [PIPEWARD] = wrap([]);

/**
 * Runs pipeward until the test ends.
 * @param {TestContext} t
 * @param {string[]} args
 */
export function start(t, args) {
  const child = spawn(PIPEWARD, args, { cwd: scratch() });
  const pid = /** @type {number} */ (child.pid);
  let stderr = "";
  child.stderr.on("data", (chunk) => (stderr += chunk));
  child.stdin.on("error", () => {}); // A test may still be writing when pipeward leaves.
  t.after(() => {
    if (child.exitCode === null && child.signalCode === null) killAll(descendants(pid));
    child.kill("SIGKILL");
  });
  return { child, pid, stderr: () => stderr };
}

/**
 * @param {TestContext} t
 * @param {string} listen
 * @param {string[]} options
 * @param {string[]} command
 */
export async function serve(t, listen, options, command) {
  const server = start(t, ["serve", "--listen", listen, "--log-level", "info", ...options, "--", ...command]);
  const url = await until("serve listens", () => {
    if (server.child.exitCode !== null) throw new Error(`serve failed: ${server.stderr()}`);
    return server.stderr().match(/listening on (\S+)\n/)?.[1];
  });
  return { ...server, url };
}

/**
 * Calls `take` with each line that ends in "\n". node:readline also emits a cut one.
 * @param {import("node:stream").Readable} stream
 * @param {(line: string) => void} take
 */
export function eachLine(stream, take) {
  let rest = "";
  stream.setEncoding("utf8").on("data", (/** @type {string} */ text) => {
    const lines = text.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop() ?? "";
    for (const line of lines) take(line);
  });
}

/**
 * At least `bytes` of JSON string that no misplaced piece leaves the same, and that a parser would respell.
 * @param {number} bytes
 */
export function filler(bytes) {
  const parts = Array.from({ length: Math.ceil(bytes / 64) }, (_, n) =>
    `${n} é😀 \\u00e9\\/\\"`.padEnd(64, "."),
  );
  return `"${parts.join("")}"`;
}
