// Connects a client to one of servers.json's servers, and performs that file's steps.
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { scratch } from "../support/harness.js";

/**
 * @typedef {import("./clients.js").Parts & { cwd: string, stderr: () => string }} Session
 * @typedef {Partial<Record<"list" | "tool" | "cancel" | "resource" | "prompt", string>>} Action
 * @typedef {Action & { arguments?: Record<string, any>, expect: string }} Step
 */

/** 3 MB with escapes and multi-byte characters, so that reads end in the middle of both. */
const LARGE = Array.from({ length: 150_000 }, (_, line) => `${line} "é" \\ 😀\n`).join("");

/** @type {Record<string, { script: string, args: string[], steps: Record<string, Step> }>} */
export const SERVERS = JSON.parse(
  readFileSync(new URL("servers.json", import.meta.url), "utf8"),
  (_, value) => (value === "$LARGE" ? LARGE : value),
);

/** @param {string} server */
export function command(server) {
  const { script, args } = SERVERS[server];
  return [process.execPath, fileURLToPath(new URL(script, import.meta.url)), ...args];
}

/**
 * Runs `body` on a connection whose server works in an empty directory, and closes it.
 * @template T
 * @param {import("./clients.js").Kind} kind
 * @param {string[]} argv
 * @param {(session: Session) => Promise<T>} body
 */
export async function withSession(kind, [command, ...args], body) {
  const cwd = scratch();
  const parts = kind.create({ command, args, cwd, stderr: "pipe" });
  let stderr = "";
  parts.transport.stderr?.on("data", (chunk) => (stderr += chunk));
  try {
    await parts.connect();
    return await body({ ...parts, cwd, stderr: () => stderr });
  } catch (error) {
    process.stderr.write(stderr);
    throw error;
  } finally {
    await parts.client.close();
  }
}

/**
 * Cancels a call at its third progress notification.
 * @param {Session} session
 * @param {import("./clients.js").Call} call
 */
async function cancel(session, call) {
  const controller = new AbortController();
  /** @type {number[]} */
  const seen = [];
  try {
    return await session.call(call, {
      signal: controller.signal,
      onprogress: ({ progress }) => seen.push(progress) === 3 && controller.abort("enough"),
    });
  } catch (error) {
    if (!controller.signal.aborted) throw error;
    return `cancelled after progress ${seen.slice(0, 3).join(", ")}`;
  }
}

/**
 * @param {Session} session
 * @param {Step} step
 */
export function perform(session, step) {
  const { client } = session;
  const args = step.arguments ?? {};
  if (step.tool) return session.call({ name: step.tool, arguments: args });
  if (step.cancel) return cancel(session, { name: step.cancel, arguments: args });
  if (step.resource) return client.readResource({ uri: step.resource });
  if (step.prompt) return client.getPrompt({ name: step.prompt, arguments: args });
  if (step.list === "tools") return client.listTools();
  if (step.list === "resources") return client.listResources();
  if (step.list === "prompts") return client.listPrompts();
  throw new Error(`unknown step: ${JSON.stringify(step)}`);
}
