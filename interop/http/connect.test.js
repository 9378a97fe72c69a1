// The official TypeScript servers behind `connect`.
import { describe } from "node:test";
import { CLIENTS } from "../mcp/clients.js";
import { withSession } from "../mcp/session.js";
import { scenario } from "../support/harness.js";
import { exercise } from "./clients.js";
import { connect, listen, script } from "./ends.js";

const [V1, V2_LEGACY, V2_AUTO] = CLIENTS;

describe("connect", { concurrency: 2 }, () => {
  for (const [server, era, kinds] of [
    ["v1-streamable", "legacy", [V1, V2_AUTO]],
    ["v1-sse", "legacy", [V1, V2_AUTO]],
    ["v2-legacy", "legacy", [V2_LEGACY, V2_AUTO]],
    ["v2-modern", "modern", [V2_AUTO]],
  ]) {
    for (const kind of kinds) {
      scenario(`${kind.name} to ${server}`, async (t) => {
        const url = await listen(t, script("../mcp/sdk-server.js", server));
        await withSession(kind, connect(url), (session) => exercise(session, era));
      });
    }
  }
});
