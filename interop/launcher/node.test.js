// examples/node_launcher.cjs, between a gateway that runs a script with `node` and a stand-in executor.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { openSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { scenario, scratch, until, wrap } from "../support/harness.js";
import { descendants, killAll, survivors } from "../support/processes.js";

const example = (name) => fileURLToPath(new URL(`../../examples/${name}`, import.meta.url));
const STAY = 'setInterval(() => {}, 1000); console.log("ready");';

/** Sets a copy of the launcher up as a user would, and starts it as a gateway would. */
function launch(t, script, { options = [], extra = [], binary = wrap([])[0] } = {}) {
  const cwd = scratch();
  const settings = { PIPEWARD: binary, OPTIONS: options, EXECUTOR: join(cwd, "executor.cjs") };
  const source = readFileSync(example("node_launcher.cjs"), "utf8").replace(
    /^const (PIPEWARD|OPTIONS|EXECUTOR) = .*$/gm,
    (_, name) => `const ${name} = ${JSON.stringify(settings[name])};`,
  );
  writeFileSync(join(cwd, "launcher.cjs"), source);
  writeFileSync(settings.EXECUTOR, `const fs = require("node:fs"); ${script}`);
  const launcher = spawn(process.execPath, ["launcher.cjs", "--stdin", "a b"], {
    cwd,
    env: { HOME: cwd },
    stdio: ["pipe", "pipe", "pipe", ...extra],
    detached: true,
  });
  t.after(() => launcher.kill("SIGKILL"));
  return launcher;
}

scenario("arguments, a document ended by EOF and the exit code pass, with the example config", async (t) => {
  const launcher = launch(
    t,
    'fs.writeSync(1, process.argv.slice(2).join("|") + fs.readFileSync(0)); process.exit(75)',
    { options: ["--config", example("pipeward.toml"), "--name", "executor"] },
  );
  launcher.stdin.end('{"task":1}');
  const [output, exit] = await Promise.all([text(launcher.stdout), once(launcher, "exit")]);
  assert.deepEqual([output, exit], ['--stdin|a b{"task":1}', [75, null]]);
});

scenario("descriptors keep their numbers, and the gateway sees the executor close one", async (t) => {
  const secret = join(scratch(), "secret");
  writeFileSync(secret, "from six");
  const launcher = launch(t, `fs.writeSync(3, fs.readFileSync(6)); fs.closeSync(3); ${STAY}`, {
    extra: ["pipe", "ignore", "ignore", openSync(secret, "r")],
  });
  assert.equal(await text(launcher.stdio[3]), "from six");
  assert.equal(launcher.exitCode, null);
});

scenario("the channel of a fork reaches the executor, with what was sent before it started", async (t) => {
  const launcher = launch(t, 'process.on("message", (got) => process.send({ got }))', { extra: ["ipc"] });
  launcher.send("early");
  assert.deepEqual((await once(launcher, "message"))[0], { got: "early" });
});

scenario("a signal to the launcher's group reaches the executor, and its status comes back", async (t) => {
  const launcher = launch(t, `process.on("SIGTERM", () => process.exit(76)); ${STAY}`);
  await once(launcher.stdout, "data");
  process.kill(-launcher.pid, "SIGTERM");
  assert.deepEqual(await once(launcher, "exit"), [76, null]);
});

scenario("the launcher dies by the signal that killed the executor", async (t) => {
  const launcher = launch(t, `process.kill(process.pid, "SIGHUP"); ${STAY}`);
  launcher.stdin.end();
  assert.deepEqual(await once(launcher, "exit"), [null, "SIGHUP"]);
});

scenario("nothing outlives a SIGKILL of the launcher", async (t) => {
  const launcher = launch(t, `process.on("SIGTERM", () => {}); ${STAY}`, { options: ["--grace", "50ms"] });
  await once(launcher.stdout, "data");
  const tree = descendants(launcher.pid);
  t.after(() => killAll(tree));
  assert.equal(tree.length, 3, "pipeward, its guardian and the executor");
  launcher.kill("SIGKILL");
  await until("the tree is gone", () => survivors(tree).length === 0);
});

scenario("a wrong path to pipeward is named", async (t) => {
  const launcher = launch(t, "", { binary: "/absent/pipeward" });
  const [errors, exit] = await Promise.all([text(launcher.stderr), once(launcher, "exit")]);
  assert.match(errors, /cannot start \/absent\/pipeward: ENOENT/);
  assert.deepEqual(exit, [125, null]);
});
