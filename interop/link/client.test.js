// examples/link_client.mjs against `run --link` and `serve --link`. test_client.py is its twin.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { writeFileSync } from "node:fs";
import { connect } from "node:net";
import { join } from "node:path";
import { describe } from "node:test";
import { Link } from "../../examples/link_client.mjs";
import { scenario, scratch, until } from "../support/harness.js";
import { descendants } from "../support/processes.js";
import { eachLine, filler, serve, start } from "./ends.js";

const RAW = ["--dialect", "raw"];
const is = (record, kind) => record.includes(`"pipeward/${kind}"`);
const all = (records, kind) => records.filter((one) => is(one, kind)).map((one) => JSON.parse(one).params);
const note = (n, bytes) => `{"jsonrpc":"2.0", "method":"note", "params":[${n},${filler(bytes)}]}`;

/** A client, and a hop that lets a test see and change the records on their way `up` to the child or `down`. */
class Rig {
  seen = { up: [], down: [] };
  change = { up: (record) => [record], down: (record) => [record] };
  stderr = "";
  hangUps = 0;

  constructor(t, options) {
    this.t = t;
    this.link = new Link({ onStderr: (bytes) => (this.stderr += bytes), ...options });
    t.after(() => this.link.close());
  }

  async open(mode, script, options = RAW) {
    const command = ["sh", "-c", script];
    if (mode === "serve") {
      this.pipeward = await serve(this.t, "tcp://127.0.0.1:0", ["--link", ...options], command);
      this.dial();
    } else {
      this.pipeward = start(this.t, ["run", "--link", ...options, "--", ...command]);
      this.attach(this.pipeward.child.stdout, this.pipeward.child.stdin);
    }
    return this.link;
  }

  dial() {
    const socket = (this.socket = connect(Number(new URL(this.pipeward.url).port), "127.0.0.1"));
    socket.setNoDelay().on("error", () => {});
    this.t.after(() => socket.destroy());
    this.attach(socket, socket);
  }

  attach(input, output) {
    const pass = (way, record) => {
      this.seen[way].push(record);
      return this.change[way](record);
    };
    const send = (record) => pass("up", record).forEach((one) => output.writable && output.write(`${one}\n`));
    const carrier = this.link.attach(send, () => (this.hangUps += 1), this.token);
    eachLine(input, (record) => input.destroyed || pass("down", record).forEach(carrier.feed));
    input.on("close", carrier.lost);
  }

  async rest() {
    const messages = [];
    for (let message; (message = await this.link.receive());) messages.push(message);
    return messages;
  }

  async assertEchoes(messages) {
    const send = async () => {
      for (const message of messages) await this.link.send(message);
      this.link.eof();
    };
    const [echoes] = await Promise.all([this.rest(), send()]);
    assert.equal(echoes.length, messages.length);
    echoes.forEach((echo, n) => assert.ok(echo.equals(Buffer.from(messages[n])), `message ${n} differs`));
    assert.equal((await this.link.exit()).code, 0);
  }

  /** Waits for three acknowledgements with no credit, and a heartbeat after them. */
  async blocked(way) {
    await until(
      "credit has run out",
      () => all(this.seen[way], "ack").filter(({ credit }) => !credit).length >= 3,
    );
    const pongs = all(this.seen.down, "pong").length;
    await until("heartbeats have passed", () => all(this.seen.down, "pong").length >= pongs + 2);
  }

  childIsGone() {
    return until("the child is gone", () => descendants(this.pipeward.pid).length === 0);
  }
}

for (const mode of ["run", "serve"]) {
  describe(`against ${mode} --link`, () => {
    scenario("large and small messages come back unchanged", async (t) => {
      const rig = new Rig(t);
      await rig.open(mode, "cat", ["--dialect", "jsonrpc"]);
      const notANumber = '{"jsonrpc":"2.0","method":"note","params":[NaN,"pipeward/chunk"]}';
      const deep = `{"jsonrpc":"2.0","method":"note","params":${"[".repeat(5000)}"pipeward"${"]".repeat(5000)}}`;
      await rig.assertEchoes([note(1, 1), note(2, 10 << 20), notANumber, deep, note(3, 1)]);
      assert.ok(rig.seen.down.includes(note(1, 1)), "a message that fits goes as itself");
    });

    for (const [end, maxFrame, flag] of [
      ["client", 512, "32000"],
      ["pipeward", 32_000, "512"],
    ]) {
      scenario(`any bytes pass, in records as small as ${end} asks`, async (t) => {
        const rig = new Rig(t, { maxFrame });
        await rig.open(mode, "cat", [...RAW, "--max-frame", flag]);
        const binary = randomBytes(100_000).filter((byte) => byte !== 10);
        await rig.assertEchoes([
          binary,
          "",
          "{}\r",
          '{"jsonrpc":"2.0","method":"pipeward/eof","params":{"seq":1}}',
        ]);
        for (const record of [...rig.seen.up, ...rig.seen.down])
          assert.ok(Buffer.byteLength(record) < 512, record);
      });
    }

    scenario("eof reaches the child, and its stderr, last bytes and exit code come back", async (t) => {
      const rig = new Rig(t);
      const link = await rig.open(mode, "cat >&2; printf unfinished; exit 3");
      await link.send("to stderr");
      link.eof();
      assert.deepEqual((await rig.rest()).map(String), ["unfinished"]);
      assert.equal((await link.exit()).code, 3);
      assert.match(rig.stderr, /^to stderr\n/);
      await assert.rejects(link.send("more"), { code: "closed" });
    });

    scenario("a signal after eof ends the child", async (t) => {
      const link = await new Rig(t).open(mode, "cat; echo ready; exec sleep 600");
      link.eof();
      assert.equal(String(await link.receive()), "ready");
      link.signal("SIGTERM");
      assert.equal((await link.exit()).signal, "SIGTERM");
    });

    scenario("close stops the child", async (t) => {
      const rig = new Rig(t);
      const link = await rig.open(mode, "echo ready; exec sleep 600", [...RAW, "--grace", "100ms"]);
      await link.receive();
      link.close();
      await assert.rejects(link.receive(), { code: "closed" });
      await rig.childIsGone();
    });

    scenario("a gateway that does not receive slows the child, and loses nothing", async (t) => {
      const window = 256 << 10;
      const rig = new Rig(t, { window, heartbeatMs: 200 });
      const link = await rig.open(mode, "seq -f %04000g 6000; echo done >&2");
      await rig.blocked("up");
      assert.ok(link.unread >= window && link.unread <= window + 32_000 + 4001, `holds ${link.unread}`);
      assert.equal(rig.stderr, "");
      assert.deepEqual(
        (await rig.rest()).map(Number),
        Array.from({ length: 6000 }, (_, n) => n + 1),
      );
      assert.equal(rig.stderr, "done\n");
    });

    scenario("a child that does not read slows the gateway, and a signal overtakes", async (t) => {
      const rig = new Rig(t, { heartbeatMs: 200 });
      const link = await rig.open(mode, "trap 'exec wc -c' USR1; echo ready; while :; do sleep 0.05; done");
      await link.receive();
      let sent = false;
      const sending = link.send(Buffer.alloc(24 << 20)).then(() => (sent = true));
      link.eof();
      await rig.blocked("down");
      assert.ok(!sent && link.unsent > 0);
      link.signal("SIGUSR1");
      await sending;
      assert.equal(Number(await link.receive()), (24 << 20) + 1);
    });

    const FAULTS = {
      corrupt: (record) => [
        record.replace(/"data":"(.)/, (_, first) => `"data":"${first === "A" ? "B" : "A"}`),
      ],
      missing: () => [],
      repeated: (record) => [record, record],
    };
    for (const [code, fault] of Object.entries(FAULTS)) {
      for (const [way, back] of [
        ["down", "up"],
        ["up", "down"],
      ]) {
        scenario(`a ${code} chunk on its way ${way} ends the session with that error`, async (t) => {
          const rig = new Rig(t);
          let chunks = 0;
          rig.change[way] = (record) => (is(record, "chunk") && ++chunks === 2 ? fault(record) : [record]);
          const link = await rig.open(mode, "cat");
          await link.send("x".repeat(600_000));
          await assert.rejects(link.receive(), { code });
          assert.equal(all(rig.seen[back], "error")[0].code, code);
          await rig.childIsGone();
        });
      }
    }
  });
}

describe("resuming", () => {
  for (const way of ["up", "down"]) {
    scenario(`cuts in mid-message on the way ${way} lose and repeat nothing`, async (t) => {
      const rig = new Rig(t);
      let chunks = 0;
      let cuts = 0;
      rig.change[way] = (record) => {
        if (!rig.socket.writable || !is(record, "chunk") || ++chunks % 23) return [record];
        cuts += 1;
        rig.socket.once("close", () => rig.dial());
        if (way === "up") rig.socket.end(record.slice(0, record.length / 2));
        else rig.socket.destroy();
        return [];
      };
      await rig.open("serve", "cat", ["--dialect", "jsonrpc"]);
      await rig.assertEchoes(Array.from({ length: 200 }, (_, n) => note(n, n % 50 === 7 ? 1 << 20 : n)));
      assert.ok(cuts >= 7, `${cuts} cuts`);
    });
  }

  scenario("heartbeats keep an idle carrier, and a silent one is noticed and replaced", async (t) => {
    const rig = new Rig(t, { heartbeatMs: 150 });
    const link = await rig.open("serve", "cat");
    await until("eight beats each way", () =>
      ["up", "down"].every((way) => all(rig.seen[way], "pong").length >= 8),
    );
    assert.equal(rig.hangUps, 0);

    const [working, old] = [rig.change, rig.socket];
    rig.change = { up: () => [], down: () => [] };
    await link.send("into the void");
    await until("the client hangs up", () => rig.hangUps);
    rig.change = working;
    rig.dial();
    assert.equal(String(await link.receive()), "into the void");
    await until("serve drops the old carrier", () => old.destroyed);
    await rig.assertEchoes(["once"]);
  });

  async function cut(t, options, flags = []) {
    const rig = new Rig(t, options);
    await (await rig.open("serve", "echo ready; cat", [...RAW, ...flags])).receive();
    rig.socket.destroy();
    return rig;
  }

  scenario("the client gives up after its resume window", async (t) => {
    const { link } = await cut(t, { heartbeatMs: 200, resumeWindowMs: 100 });
    await assert.rejects(link.receive(), { code: "expired" });
  });

  scenario("serve gives up after its own", async (t) => {
    const rig = await cut(t, {}, ["--resume-window", "100ms"]);
    await rig.childIsGone();
    rig.dial();
    await assert.rejects(rig.link.receive(), { code: "unknown_session" });
  });

  for (const [code, member, value] of [
    ["wrong_token", "token", "guess"],
    ["bad_count", "received", 99],
  ]) {
    scenario(`a wrong ${member} is refused`, async (t) => {
      const rig = await cut(t);
      rig.change.up = (record) => [
        JSON.stringify(JSON.parse(record, (key, old) => (key === member ? value : old))),
      ];
      rig.dial();
      await assert.rejects(rig.link.receive(), { code });
    });
  }

  scenario("a session of run ends with its carrier", async (t) => {
    const rig = new Rig(t);
    await (await rig.open("run", "echo ready; cat")).receive();
    rig.pipeward.child.kill("SIGKILL");
    await assert.rejects(rig.link.receive(), { code: "no_carrier" });
  });
});

describe("opening", () => {
  for (const way of ["up", "down"]) {
    scenario(`a future version on its way ${way} is refused`, async (t) => {
      const rig = new Rig(t);
      rig.change[way] = (record) => [record.replace('"version":1', '"version":2')];
      await assert.rejects((await rig.open("run", "cat")).receive(), { code: "version" });
    });
  }

  scenario("a login's banner is skipped", async (t) => {
    const rig = new Rig(t);
    rig.change.down = (record) => (is(record, "hello") ? ["Welcome!", "[sudo] no [tty]", record] : [record]);
    await rig.open("run", "cat");
    await rig.assertEchoes(["hello"]);
  });

  for (const [peer, reply] of [
    ["answers something else", ['{"id":1}']],
    ["says nothing", []],
  ]) {
    scenario(`a peer that ${peer} is no link`, async (t) => {
      const { link } = new Rig(t, { heartbeatMs: reply.length ? 600_000 : 10 });
      reply.forEach(
        link.attach(
          () => {},
          () => {},
        ).feed,
      );
      await assert.rejects(link.receive(), { code: "not_link" });
    });
  }

  scenario("a peer that echoes is no link", async (t) => {
    const rig = new Rig(t);
    const { child } = start(t, ["run", ...RAW, "--", "cat"]);
    rig.attach(child.stdout, child.stdin);
    await assert.rejects(rig.link.receive(), /not_link: the peer echoes/);
  });

  scenario("the bearer token is checked", async (t) => {
    const file = join(scratch(), "token");
    writeFileSync(file, "right\n", { mode: 0o600 });
    const first = async (token) =>
      (
        await Object.assign(new Rig(t), { token }).open("serve", "echo in", [...RAW, "--token-file", file])
      ).receive();
    assert.equal(String(await first("right")), "in");
    await assert.rejects(first("wrong"), { code: "unauthorized" });
  });
});

scenario("a message of maxMessage bytes arrives, and a longer one is an error", async (t) => {
  const link = await new Rig(t, { maxMessage: 100_000 }).open("run", "cat");
  await link.send("x".repeat(100_000));
  assert.equal((await link.receive()).length, 100_000);
  await link.send("x".repeat(100_001));
  await assert.rejects(link.receive(), { code: "overrun" });
});
