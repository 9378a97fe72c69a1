// The official TypeScript clients against `serve`.
import { describe } from "node:test";
import { scenario } from "../support/harness.js";
import { AUTO, exercise, HTTP_CLIENTS, LEGACY, SSE } from "./clients.js";
import { script, serve } from "./ends.js";

const FIXTURE = script("../mcp/fixture-server.js");

describe("serve", { concurrency: 2 }, () => {
  for (const { name, era, open } of HTTP_CLIENTS) {
    scenario(`${name}`, async (t) => exercise(await open(t, await serve(t, FIXTURE)), era));
  }

  scenario("a client in auto mode falls back when the child is legacy only", async (t) => {
    const url = await serve(t, script("../mcp/sdk-server.js", "v1-stdio"));
    await exercise(await AUTO.open(t, url), "legacy");
  });

  scenario("one URL takes all three transports at once", async (t) => {
    const url = await serve(t, FIXTURE);
    await Promise.all([LEGACY, SSE, AUTO].map(async ({ era, open }) => exercise(await open(t, url), era)));
  });
});
