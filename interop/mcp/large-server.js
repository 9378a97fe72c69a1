// A server for both protocol eras, whose results are large in each of the ways that a result can be.
import { McpServer } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { z } from "zod";

const TEXT = 'a "line" of é \\ 😀\n'.repeat(10_000);
const BINARY = Buffer.from(TEXT).toString("base64");
const ROWS = Array.from({ length: 20_000 }, (_, row) => ({ row }));

/** @param {string} text */
const block = (text) => ({ type: /** @type {const} */ ("text"), text });
/** @param {string} uri */
const blob = (uri) => ({ uri, blob: BINARY, mimeType: "application/zip" });

serveStdio(() => {
  const server = new McpServer({ name: "large", version: "1.0.0" });
  server.registerTool("text", { outputSchema: z.object({ lines: z.number() }) }, () => ({
    content: [block(TEXT)],
    structuredContent: { lines: 10_000 },
  }));
  // No part of these rows matches the schema.
  const rows = z.array(z.object({ row: z.number() })).min(ROWS.length);
  server.registerTool("rows", { outputSchema: z.object({ rows }) }, () => ({
    content: [],
    structuredContent: { rows: ROWS },
  }));
  server.registerTool("blocks", {}, () => ({ content: ROWS.map(({ row }) => block(`${row}`)) }));
  server.registerTool("binary", {}, () => ({
    content: [
      { type: "image", data: BINARY, mimeType: "image/png" },
      { type: "audio", data: BINARY, mimeType: "audio/wav" },
      { type: "resource", resource: blob("large://blob") },
    ],
  }));
  server.registerResource("blob", "large://blob", {}, (uri) => ({ contents: [blob(uri.href)] }));
  for (let number = 0; number < 1000; number++) {
    server.registerPrompt(`prompt-${number}`, {}, () => ({
      messages: [{ role: "user", content: block(TEXT) }],
    }));
  }
  return server;
});
