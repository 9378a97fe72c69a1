// Each client raises pipeward's failure answers, and leaves nothing behind.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe } from "node:test";
import { scenario, until, wrap } from "../support/harness.js";
import { descendants, killAll, survivors } from "../support/processes.js";
import { CLIENTS } from "./clients.js";
import { command, SERVERS, withSession } from "./session.js";

async function failure(promise, reason) {
  const error = await promise.then(
    () => assert.fail(`succeeded instead of failing with ${reason}`),
    (error) => error,
  );
  assert.deepEqual([error.code, error.data?.reason], [-31000, reason], `raised ${error}`);
  return error;
}

for (const kind of CLIENTS) {
  describe(kind.name, () => {
    for (const server of ["everything", "fixture"]) {
      scenario(`names the signal that killed ${server} mid-call`, () =>
        withSession(kind, wrap(command(server)), async (session) => {
          const slow = SERVERS[server].steps["follows progress and cancels"];
          let begun = false;
          const call = session.call(
            { name: slow.cancel, arguments: slow.arguments ?? {} },
            { onprogress: () => (begun = true) },
          );
          await until("the call has begun", () => begun);
          const child = descendants(session.transport.pid).find(
            ({ program }) => program === process.execPath,
          );
          process.kill(child.pid, "SIGKILL");

          const { message, data } = await failure(call, "child_exited");
          assert.match(message, /SIGKILL/);
          assert.equal(data.exit.signal, "SIGKILL");
          assert.equal(data.delivered, true);
        }),
      );
    }

    scenario("fails to connect to a missing command", async () => {
      const connecting = withSession(kind, wrap(["no-such-mcp-server"]), async () => {});
      const { message, data } = await failure(connecting, "spawn_failed");
      assert.match(message, /no-such-mcp-server/);
      assert.equal(data.delivered, false);
    });

    describe("a result over the client's 10 MiB line limit", () => {
      const read = (session, bytes) => {
        writeFileSync(join(session.cwd, "file"), "x".repeat(bytes));
        return session.call({ name: "read_text_file", arguments: { path: "file" } });
      };
      const TOO_LARGE = 11 << 20;

      scenario("closes the connection without pipeward", () =>
        withSession(kind, command("filesystem"), (session) =>
          assert.rejects(read(session, TOO_LARGE), /Connection closed/),
        ),
      );

      scenario("fails only that call with --max-to-gateway", () =>
        withSession(kind, wrap(command("filesystem"), ["--max-to-gateway", "9MiB"]), async (session) => {
          const { message } = await failure(read(session, TOO_LARGE), "too_large");
          assert.match(message, /--max-to-gateway/);
          assert.equal((await read(session, 3)).content[0].text, "xxx");
        }),
      );
    });

    scenario("leaves no process after closing", async (t) => {
      const tree = await withSession(kind, wrap(command("fixture")), async (session) => {
        await session.call({ name: "start-daemon" });
        return descendants();
      });
      t.after(() => killAll(tree));
      assert.ok(tree.some(({ program }) => program === "sleep"));
      await until("the tree is gone", () => survivors(tree).length === 0);
    });
  });
}
