// What works without pipeward gives the same results with it.
import assert from "node:assert/strict";
import { test } from "node:test";
import { PATIENCE_MS, wrap } from "../support/harness.js";
import { CLIENTS } from "./clients.js";
import { command, perform, SERVERS, withSession } from "./session.js";

for (const kind of CLIENTS) {
  for (const [server, { steps }] of Object.entries(SERVERS)) {
    test(`${kind.name}: ${server}`, { timeout: PATIENCE_MS }, async (t) => {
      const transcript = async (session) => {
        const results = {};
        for (const [name, step] of Object.entries(steps)) results[name] = await perform(session, step);
        return results;
      };
      const [direct, wrapped] = await Promise.all([
        withSession(kind, command(server), transcript),
        withSession(kind, wrap(command(server)), transcript),
      ]);

      for (const [name, { expect }] of Object.entries(steps)) {
        await t.test(name, () => {
          // Two equal failures must not pass for parity.
          const wanted = JSON.stringify(expect.replace("$ERA", kind.era)).slice(1, -1);
          const got = JSON.stringify(direct[name]);
          assert.ok(got.includes(wanted), `unexpected without pipeward: ${got.slice(0, 500)}`);
          assert.deepEqual(wrapped[name], direct[name]);
        });
      }
    });
  }
}
