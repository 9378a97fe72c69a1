// An MCP server whose tools misbehave on request.
import { writeFileSync } from "node:fs";
import { createInterface } from "node:readline";

/** @type {unknown[]} */
const held = [];
let mended = false;

/** @param {unknown} id */
const answer = (id, isError = false) =>
  console.log(JSON.stringify({ jsonrpc: "2.0", id, result: { content: [], isError } }));

/** @type {Record<string, (id: unknown) => void>} */
const TOOLS = {
  work: (id) => answer(id),
  search: (id) => answer(id, !mended),
  hang: (id) => held.push(id),
  mend(id) {
    mended = true;
    for (const each of [...held.splice(0), id]) answer(each);
  },
  flood(id) {
    const params = { level: "info", data: "x".repeat(10_000) };
    const line = JSON.stringify({ jsonrpc: "2.0", method: "notifications/message", params });
    for (let n = 0; n < 200; n += 1) console.log(line);
    answer(id);
  },
  exit: () => process.exit(1),
  die: () => process.kill(process.pid, "SIGKILL"),
  // What the kernel leaves behind, in the directory that --cgroup-dir names.
  exhaust() {
    writeFileSync("memory.events", "oom_kill 1\n");
    process.kill(process.pid, "SIGKILL");
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const { id, method, params } = JSON.parse(line);
  if (method === "tools/call") TOOLS[params.name](id);
}
