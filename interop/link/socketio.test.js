// An executor reaches its gateway through socket.io, whose server takes 1,000,000 bytes at a time.
import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { Server } from "socket.io";
import { io } from "socket.io-client";
import { Link } from "../../examples/link_client.mjs";
import { scenario, scratch } from "../support/harness.js";
import { eachLine, filler, start } from "./ends.js";

const REQUEST = '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"dump"}}';
const result = (bytes) =>
  `{"jsonrpc":"2.0", "id":1, "result":{"content":[{"type":"text","text":${filler(bytes)}}]}}`;
const LARGE = result(20 << 20);

/** The gateway's socket to an executor that answers one request. */
async function executor(t, options, answer) {
  const http = createServer();
  const gateway = new Server(http);
  await once(http.listen(0, "127.0.0.1"), "listening");
  const bridge = io(`http://127.0.0.1:${http.address().port}`, {
    transports: ["websocket"],
    reconnection: false,
  });
  t.after(() => bridge.close());
  t.after(() => gateway.close());

  const file = join(scratch(), "answer");
  writeFileSync(file, `${answer}\n`);
  const { child } = start(t, ["run", ...options, "--", "sh", "-c", 'read -r request; cat "$0" -', file]);
  bridge.on("line", (line) => child.stdin.write(`${line}\n`));
  eachLine(child.stdout, (line) => bridge.emit("line", line));
  return new Promise((resolve) => gateway.once("connection", resolve));
}

scenario("without the link, a result under the limit arrives", async (t) => {
  const small = result(800_000);
  const socket = await executor(t, [], small);
  socket.emit("line", REQUEST);
  assert.ok((await once(socket, "line"))[0] === small);
});

scenario("without the link, a 20 MiB result closes the connection", async (t) => {
  const socket = await executor(t, [], LARGE);
  socket.emit("line", REQUEST);
  const [reason, cause] = await Promise.race([
    once(socket, "disconnect"),
    once(socket, "line").then(() => []),
  ]);
  assert.equal(reason, "transport error");
  assert.match(cause.message, /Max payload size exceeded/);
});

scenario("with the link, it arrives byte for byte", async (t) => {
  const socket = await executor(t, ["--link"], LARGE);
  const link = new Link();
  t.after(() => link.close());
  const carrier = link.attach(
    (record) => socket.emit("line", record),
    () => socket.disconnect(true),
  );
  socket.on("line", carrier.feed).on("disconnect", carrier.lost);

  await link.send(REQUEST);
  const answer = await link.receive();
  assert.ok(answer.length > 20 << 20 && answer.equals(Buffer.from(LARGE)));
  link.eof();
  assert.equal(await link.receive(), null);
  assert.equal((await link.exit()).code, 0);
});
