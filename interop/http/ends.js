// Starts the HTTP ends: `pipeward serve`, and the servers that `pipeward connect` faces.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { fileURLToPath } from "node:url";
import { binary, until } from "../support/harness.js";

/** @typedef {import("node:test").TestContext} TestContext */

/**
 * @param {string} path Relative to this folder.
 * @param {string[]} args
 */
export const script = (path, ...args) => [
  process.execPath,
  fileURLToPath(new URL(path, import.meta.url)),
  ...args,
];

/** @param {string} url */
export const connect = (url) => [binary(), "connect", url];

/**
 * Runs a command until the test ends, and returns the first match of `ready` in its stderr.
 * @param {TestContext} t
 * @param {string[]} argv
 * @param {RegExp} ready
 */
export async function start(t, [command, ...args], ready) {
  const child = spawn(command, args, { stdio: ["ignore", "ignore", "pipe"] });
  await once(child, "spawn");
  const exited = once(child, "exit");
  t.after(async () => {
    child.kill("SIGKILL");
    await exited;
  });
  let log = "";
  child.stderr.on("data", (chunk) => (log += chunk));
  const match = await until(`${command} is ready`, () => {
    if (child.exitCode !== null) throw new Error(`${command} exited:\n${log}`);
    return ready.exec(log);
  });
  return /** @type {RegExpExecArray} */ (match);
}

/**
 * Runs a server until the test ends, and returns its URL.
 * @param {TestContext} t
 * @param {string[]} argv
 */
export const listen = async (t, argv) => (await start(t, argv, /listening on (http:\S+)\s/))[1];

/**
 * @param {TestContext} t
 * @param {string[]} command
 * @param {string[]} options
 */
export function serve(t, command, options = []) {
  const address = ["--listen", "http://127.0.0.1:0/mcp", "--log-level", "info"];
  return listen(t, [binary(), "serve", ...address, ...options, "--", ...command]);
}
