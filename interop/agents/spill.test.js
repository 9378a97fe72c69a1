// Each TypeScript SDK accepts what `--on-oversize spill` has shortened, and its turn ends.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { Readable, Writable } from "node:stream";
import { fileURLToPath } from "node:url";
import * as acp2 from "@agentclientprotocol/sdk/experimental/v2";
import { scenario, scratch, wrap } from "../support/harness.js";
import { executable } from "./executable.js";
import { acpV1, acpV2, claude, codexRun, codexStreamed } from "./gateways.js";

const SCRIPTED = fileURLToPath(new URL("scripted.js", import.meta.url));
const OPTIONS = ["--on-oversize", "spill", "--spill-dir", "spill", "--max-to-gateway", "8KB"];
const executor = (directory, dialect) =>
  executable(directory, wrap([process.execPath, SCRIPTED, dialect], OPTIONS));

/** The content of the file that a shortened text names. */
const named = (text) => readFileSync(text.match(/ in (\/.*\.json)\]/)[1], "utf8");

for (const [name, gateway, dialect, files] of [
  ["Claude Agent SDK", claude, "claude", 3],
  ["Codex SDK, run", codexRun, "exec", 2],
  ["Codex SDK, streamed", codexStreamed, "exec", 2],
  ["ACP SDK, version 1", acpV1, "acp", 2],
  ["ACP SDK, version 2", acpV2, "acp", 4],
]) {
  scenario(`${name} gets the start of a large answer, and the name of its file`, async () => {
    const directory = scratch();
    const seen = await gateway(executor(directory, dialect), "large");
    assert.deepEqual(Object.keys(seen), ["answer"], seen.raised);
    assert.match(seen.answer, /^(All done\.){100}/);
    assert.ok(named(seen.answer).includes("All done.".repeat(200_000)));
    assert.equal(readdirSync(join(directory, "spill")).length, files);
  });
}

scenario("ACP SDK gets a shortened image as text, and a terminal's output as base64", async () => {
  const child = spawn(executor(scratch(), "acp"), { stdio: ["pipe", "pipe", "inherit"] });
  const exited = once(child, "exit");
  const stream = acp2.ndJsonStream(Writable.toWeb(child.stdin), Readable.toWeb(child.stdout));
  const updates = {};
  try {
    await acp2.client({ name: "interop" }).connectWith(stream, async (context) => {
      const info = { name: "interop", version: "0" };
      await context.request("initialize", { protocolVersion: 2, info, capabilities: {} });
      const session = await context.buildSession("/").start();
      await session.prompt("large");
      for (let next; next?.kind !== "stop"; ) {
        next = await session.nextUpdate();
        updates[next.update?.sessionUpdate] = next.update;
      }
    });
  } finally {
    child.stdin.end();
    await exited;
  }
  assert.match(named(updates.tool_call_update.content[0].content.text), /image\/png/);
  for (const { data } of [updates.terminal_output_chunk, updates.terminal_update.output]) {
    assert.match(atob(data), /^(All done\.){100}/);
    assert.match(named(atob(data)), /terminalId/);
  }
});
