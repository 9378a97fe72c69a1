// A server for both protocol eras, since the reference servers speak only the legacy one. It also shows
// what they keep to themselves: whether a cancellation arrived.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { inputRequired, McpServer } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { z } from "zod";

/** @param {string} text */
const block = (text) => ({ type: /** @type {const} */ ("text"), text });
/** @param {string} text */
const say = (text) => ({ content: [block(text)] });
/** @param {string} text */
const ask = (text) => ({ messages: [{ role: /** @type {const} */ ("user"), content: block(text) }] });

serveStdio(({ era }) => {
  const server = new McpServer({ name: "fixture", version: "1.0.0" });
  const message = z.object({ message: z.string() });
  let cancellations = 0;

  server.registerResource("note", "fixture://note", {}, (uri) => ({
    contents: [{ uri: uri.href, text: "a note" }],
  }));
  server.registerPrompt("greet", { argsSchema: message }, ({ message }) => ask(`Greet ${message}`));

  server.registerTool("era", {}, () => say(era));
  server.registerTool("echo", { inputSchema: message }, ({ message }) => say(message));
  server.registerTool("sample", {}, ({ mcpReq }) => {
    if (mcpReq.inputResponses) return say(JSON.stringify(mcpReq.inputResponses.reply));
    const reply = inputRequired.createMessage({ ...ask("a question"), maxTokens: 10 });
    return inputRequired({ inputRequests: { reply } });
  });

  server.registerTool("hang", {}, async ({ mcpReq }) => {
    const cancelled = once(mcpReq.signal, "abort");
    const progressToken = mcpReq._meta?.progressToken ?? "";
    for (const progress of [1, 2, 3]) {
      await mcpReq.notify({ method: "notifications/progress", params: { progressToken, progress } });
    }
    await cancelled;
    cancellations += 1;
    return say("too late");
  });
  server.registerTool("cancellations", {}, () => say(`${cancellations} cancelled`));

  // In a session of its own, so that no client's signal to a process group reaches it.
  server.registerTool("start-daemon", {}, async () => {
    const daemon = spawn("sleep", ["600"], { detached: true, stdio: "ignore" });
    await once(daemon, "spawn");
    daemon.unref();
    return say("started");
  });
  return server;
});
