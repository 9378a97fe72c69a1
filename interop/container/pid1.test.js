// pipeward as pid 1 of its own namespace, and in a root that has no shell, as in a distroless image.
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, mkdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { scenario, scratch, until, wrap } from "../support/harness.js";

const CALL = '{"jsonrpc":"2.0","id":1,"method":"tools/call"}';
const NAMESPACE = [...(process.getuid() === 0 ? [] : ["--map-root-user"]), "--pid", "--kill-child"];

function contained(t, flags, command, cwd) {
  const unshare = spawn("unshare", [...NAMESPACE, ...flags, ...command], { cwd, detached: true });
  t.after(() => unshare.kill("SIGKILL"));
  const lines = createInterface({ input: unshare.stdout })[Symbol.asyncIterator]();
  return { unshare, closed: once(unshare, "close"), next: async () => JSON.parse((await lines.next()).value) };
}

const childrenOf = (pid) => readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8").match(/\d+/g) ?? [];

/** A directory that holds these programs, their libraries and nothing else. */
function rootWith(programs) {
  const root = scratch();
  const libraries = programs.flatMap((program) => execFileSync("ldd", [program]).toString().match(/\/\S+/g));
  for (const file of new Set([...programs, ...libraries])) cpSync(file, join(root, file), { dereference: true });
  mkdirSync(join(root, "proc"));
  return root;
}

for (const [having, flags] of [
  ["/proc", ["--mount-proc"]],
  ["no /proc", []],
]) {
  scenario(`with no shell, no /dev and ${having}, it relays, forwards SIGTERM and explains`, async (t) => {
    const command = wrap(["/bin/cat"]);
    const { unshare, closed, next } = contained(t, [...flags, "--root", rootWith([command[0], "/bin/cat"])], command);
    unshare.stdin.write(`${CALL}\n`);
    assert.equal((await next()).method, "tools/call");

    process.kill(Number(childrenOf(unshare.pid)[0]), "SIGTERM");
    assert.deepEqual((await next()).error.data.exit, { signal: "SIGTERM" });
    // The kernel lets no signal of its own kill pid 1.
    assert.deepEqual(await closed, [143, null]);
  });
}

scenario("as pid 1 it reaps what it adopts, and waits for the exit hook", async (t) => {
  const cwd = scratch();
  // The subshell leaves a process that pipeward never started, which ends on a signal from this test.
  const command = wrap(["sh", "-c", "read call; exit 3"], ["--on-event", "sleep 0.5; cat >>events"]);
  const launch = ["sh", "-c", '(sleep 60 >&- 2>&- &); exec "$@"', "sh", ...command];
  const { unshare, closed, next } = contained(t, ["--mount-proc"], launch, cwd);
  const init = await until("pid 1 runs", () => childrenOf(unshare.pid)[0]);
  const isNamed = (name) => (pid) => {
    try {
      return readFileSync(`/proc/${pid}/comm`, "utf8") === `${name}\n`;
    } catch {
      return false;
    }
  };
  await until("the guardian runs", () => childrenOf(init).some(isNamed("pw-guardian")));
  const stranger = await until("the stranger runs", () => childrenOf(init).find(isNamed("sleep")));
  process.kill(Number(stranger), "SIGKILL");
  await until("it is reaped", () => !childrenOf(init).includes(stranger));

  unshare.stdin.write(`${CALL}\n`);
  assert.equal((await next()).error.data.reason, "child_exited");
  assert.deepEqual(await closed, [3, null]);
  assert.match(readFileSync(join(cwd, "events"), "utf8"), /"event":"exit"/);
});
