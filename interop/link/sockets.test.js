// Official clients and other people's WebSocket servers against `serve` and `connect`.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { createServer as createTlsServer } from "node:https";
import { join } from "node:path";
import { describe } from "node:test";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { WebSocketClientTransport } from "@modelcontextprotocol/sdk/client/websocket.js";
import { WebSocket, WebSocketServer } from "ws";
import { CLIENTS, V1 } from "../mcp/clients.js";
import { command, perform, SERVERS, withSession } from "../mcp/session.js";
import { scenario, scratch, until } from "../support/harness.js";
import { descendants } from "../support/processes.js";
import { eachLine, filler, PIPEWARD, serve, start } from "./ends.js";

// The transport wants the global one, which Node 20 lacks.
globalThis.WebSocket ??= WebSocket;

const servers = ({ pid }) => descendants(pid).filter(({ program }) => program === process.execPath);
const strings = (value) =>
  typeof value === "object" ? Object.values(value ?? {}).flatMap(strings) : [`${value}`];

async function performAll(session, steps, era) {
  for (const [name, step] of steps) {
    const outcome = strings(await perform(session, step)).join("\n");
    assert.ok(outcome.includes(step.expect.replace("$ERA", era)), `${name}: ${outcome.slice(0, 500)}`);
  }
}

/** Kills the one server behind `server` during a call. */
async function assertFailureAnswer(session, server) {
  const { cancel: name, arguments: args } = SERVERS.everything.steps["follows progress and cancels"];
  let begun = false;
  const call = session.call({ name, arguments: args }, { onprogress: () => (begun = true) });
  await until("the call has begun", () => begun);
  process.kill(servers(server)[0].pid, "SIGKILL");
  await assert.rejects(call, ({ code, data }) => {
    assert.deepEqual([code, data?.reason, data?.delivered], [-31000, "child_exited", true]);
    assert.equal(data.exit.signal, "SIGKILL");
    return true;
  });
}

/** A certificate for 127.0.0.1, and the authority that signed it. */
function certificate() {
  const cwd = scratch();
  const make = (name, ...more) => {
    const common = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split(" ");
    const files = ["-subj", `/CN=${name}`, "-keyout", `${name}.key`, "-out", `${name}.pem`];
    execFileSync("openssl", [...common, ...files, ...more], { cwd, stdio: "pipe" });
  };
  make("ca");
  const leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"];
  make("leaf", "-CA", "ca.pem", "-CAkey", "ca.key", ...leaf);
  return { ca: join(cwd, "ca.pem"), cert: join(cwd, "leaf.pem"), key: join(cwd, "leaf.key") };
}

function tokenFile() {
  const file = join(scratch(), "token");
  writeFileSync(file, "open-sesame\n", { mode: 0o600 });
  return file;
}

describe("the version 1 WebSocket client against serve", () => {
  async function connect(t) {
    const server = await serve(t, "ws://127.0.0.1:0/mcp", [], command("everything"));
    const client = new Client({ name: "interop", version: "1.0.0" });
    await client.connect(new WebSocketClientTransport(new URL(server.url)));
    t.after(() => client.close());
    return { server, client, call: (call, options) => client.callTool(call, undefined, options) };
  }

  scenario("uses a server, which ends with the connection", async (t) => {
    const session = await connect(t);
    const steps = Object.entries(SERVERS.everything.steps).filter(
      ([name]) => !/^(samples|lists tools)$/.test(name),
    );
    await performAll(session, steps, "legacy");
    assert.equal(servers(session.server).length, 1);
    await session.client.close();
    await until("the server is gone", () => servers(session.server).length === 0);
  });

  scenario("raises the failure answer when the server is killed mid-call", async (t) => {
    const session = await connect(t);
    await assertFailureAnswer(session, session.server);
  });
});

describe("connect against a ws server", () => {
  const request = (bytes) => `{"jsonrpc":"2.0", "id":1, "method":"echo", "params":[${filler(bytes)}]}`;
  const answerTo = (text) => text.replace('"method":"echo", "params"', '"result"');

  /** Answers in two fragments with a ping between them, as RFC 6455 allows. */
  function echo(socket, text) {
    const answer = Buffer.from(answerTo(text));
    socket.send(answer.subarray(0, 40), { binary: false, fin: false });
    socket.ping();
    socket.send(answer.subarray(40));
  }

  async function listen(t, answer, tls) {
    const http = tls
      ? createTlsServer({ cert: readFileSync(tls.cert), key: readFileSync(tls.key) })
      : createServer();
    const seen = { upgrades: [], messages: [], pongs: 0 };
    new WebSocketServer({ server: http }).on("connection", (socket, { url, headers }) => {
      t.after(() => socket.terminate());
      seen.upgrades.push([url, socket.protocol, headers.authorization]);
      socket.on("pong", () => (seen.pongs += 1));
      socket.on("message", (data, binary) => {
        seen.messages.push(binary ? data : data.toString());
        answer(socket, data.toString());
      });
    });
    await once(http.listen(0, "127.0.0.1"), "listening");
    t.after(() => http.close());
    return { url: `${tls ? "wss" : "ws"}://127.0.0.1:${http.address().port}/mcp?a=b`, seen };
  }

  function ask(t, args, text) {
    const { child } = start(t, ["connect", ...args]);
    child.stdin.write(`${text}\n`);
    return new Promise((resolve) => eachLine(child.stdout, resolve));
  }

  for (const scheme of ["ws", "wss"]) {
    scenario(`carries megabytes unchanged over ${scheme}`, async (t) => {
      const tls = scheme === "wss" ? certificate() : undefined;
      const { url, seen } = await listen(t, echo, tls);
      const text = request(3 << 20);
      const answer = await ask(
        t,
        ["--token-file", tokenFile(), ...(tls ? ["--tls-ca", tls.ca] : []), url],
        text,
      );
      assert.ok(answer === answerTo(text), answer.slice(0, 500));
      assert.ok(seen.messages.length === 1 && seen.messages[0] === text);
      assert.deepEqual(seen.upgrades, [["/mcp?a=b", "mcp", "Bearer open-sesame"]]);
      await until("the ping is answered", () => seen.pongs === 1);
    });
  }

  scenario("refuses a certificate from another authority", async (t) => {
    const { url, seen } = await listen(t, echo, certificate());
    const { error } = JSON.parse(await ask(t, ["--tls-ca", certificate().ca, url], request(1)));
    assert.deepEqual([error.code, error.data.reason, error.data.delivered], [-31000, "unreachable", false]);
    assert.match(error.message, /certificate/i);
    assert.deepEqual(seen.upgrades, []);
  });

  scenario("answers a request that the server hangs up on", async (t) => {
    const { url } = await listen(t, (socket) => socket.terminate());
    const { id, error } = JSON.parse(await ask(t, [url], request(1)));
    assert.deepEqual([id, error.code, error.data.delivered], [1, -31000, true]);
  });
});

scenario("a ws client with the token reaches serve over wss, and one without does not", async (t) => {
  const { ca, cert, key } = certificate();
  const options = ["--tls-cert", cert, "--tls-key", key, "--token-file", tokenFile()];
  const { url } = await serve(t, "wss://127.0.0.1:0", options, command("fixture"));
  const open = (headers) => new WebSocket(url, "mcp", { ca: readFileSync(ca), headers });
  await assert.rejects(once(open({}), "open"), /401/);

  const socket = open({ authorization: "Bearer open-sesame" });
  t.after(() => socket.terminate());
  await once(socket, "open");
  socket.send('{"jsonrpc":"2.0","id":1,"method":"ping"}');
  const [data, binary] = await once(socket, "message");
  assert.deepEqual([JSON.parse(data), binary], [{ jsonrpc: "2.0", id: 1, result: {} }, false]);
});

describe("stdio clients through connect --link and serve --link", () => {
  const steps = Object.entries(SERVERS.fixture.steps);
  const places = [
    () => "tcp://127.0.0.1:0",
    () => "ws://127.0.0.1:0",
    () => `unix:${join(scratch(), "socket")}`,
  ];

  CLIENTS.forEach((kind, index) => {
    const listen = places[index % places.length]();
    scenario(`${kind.name} uses a server over ${listen.split(":")[0]}`, async (t) => {
      const options = ["--link", "--token-file", tokenFile()];
      const server = await serve(t, listen, options, command("fixture"));
      await withSession(kind, [PIPEWARD, "connect", ...options, server.url], (session) =>
        performAll(session, steps, kind.era),
      );
      await until("the server is gone", () => servers(server).length === 0);
    });
  });

  scenario("a server killed mid-call gives the failure answer", async (t) => {
    const server = await serve(t, "tcp://127.0.0.1:0", ["--link"], command("everything"));
    await withSession(V1, [PIPEWARD, "connect", "--link", server.url], (session) =>
      assertFailureAnswer(session, server),
    );
  });
});
