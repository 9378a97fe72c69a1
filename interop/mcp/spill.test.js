// Each client accepts what `--on-oversize spill` has shortened, and its user learns where the rest is.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe } from "node:test";
import { fileURLToPath } from "node:url";
import { scenario, wrap } from "../support/harness.js";
import { CLIENTS } from "./clients.js";
import { command, withSession } from "./session.js";

const LARGE = [process.execPath, fileURLToPath(new URL("large-server.js", import.meta.url))];
const spilling = (limit) => ["--on-oversize", "spill", "--spill-dir", "spill", "--max-to-gateway", limit];

/** Checks that `text` names the file that the result is marked with, and returns the result in that file. */
function whole(result, text) {
  const { path, bytes } = result._meta["dev.pipeward/spill"];
  assert.ok(text.includes(path), text);
  const file = readFileSync(path);
  assert.equal(file.length, bytes);
  return JSON.parse(file.toString()).result;
}

for (const kind of CLIENTS) {
  describe(kind.name, () => {
    scenario("accepts each kind of shortened result", () =>
      withSession(kind, wrap(LARGE, spilling("8KB")), async ({ client, call }) => {
        // The list is what makes a client check results against their schemas.
        await client.listTools();

        const text = await call({ name: "text" });
        const [start] = text.content[0].text.split("… [pipeward");
        assert.ok(start.length > 1000 && whole(text, text.content[0].text).content[0].text.startsWith(start));
        assert.deepEqual([text.structuredContent, text.isError], [{ lines: 10_000 }, undefined]);

        const rows = await call({ name: "rows" });
        assert.equal(whole(rows, rows.content.at(-1).text).structuredContent.rows.length, 20_000);
        assert.deepEqual([rows.structuredContent, rows.isError], [undefined, true]);

        const blocks = await call({ name: "blocks" });
        assert.equal(whole(blocks, blocks.content.at(-1).text).content.length, 20_000);

        const binary = await call({ name: "binary" });
        for (const block of binary.content) whole(binary, block.text ?? block.resource.text);

        const read = await client.readResource({ uri: "large://blob" });
        assert.ok(whole(read, read.contents[0].text).contents[0].blob);

        const prompt = await client.getPrompt({ name: "prompt-0" });
        whole(prompt, prompt.messages[0].content.text);

        const list = await client.listPrompts();
        assert.equal(whole(list, list.prompts.at(-1).description).prompts.length, 1000);
      }),
    );

    scenario("reads a file over its own line limit from the reference server", () =>
      withSession(kind, wrap(command("filesystem"), spilling("9MiB")), async ({ client, call, cwd }) => {
        const content = "x".repeat(11 << 20);
        writeFileSync(join(cwd, "file"), content);
        await client.listTools();
        const result = await call({ name: "read_text_file", arguments: { path: "file" } });
        assert.ok(whole(result, result.content[0].text).content[0].text === content);
      }),
    );
  });
}
