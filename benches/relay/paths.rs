//! The ways from the client to the child that are compared.

use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// Commands, in which `CHILD`, `SCRIPT` and `ADDRESS` are filled in. With no `client`, the benchmark is the client.
#[derive(Clone, Copy)]
pub struct Path {
    pub name: &'static str,
    pub client: &'static str,
    server: &'static str,
}

impl Path {
    pub fn is_http(self) -> bool {
        self.server.contains("http://")
    }
}

const fn path(name: &'static str, client: &'static str, server: &'static str) -> Path {
    Path { name, client, server }
}

pub const DIRECT: Path = path("Direct", "CHILD", "");

pub const STDIO: &[Path] = &[
    DIRECT,
    path("socat", "socat - EXEC:CHILD", ""),
    path("pipeward", "pipeward run --metrics 127.0.0.1:0 --log-level error -- CHILD", ""),
];

pub const REGISTERING: &[Path] = &[
    path("Off", "pipeward run --state-dir off -- CHILD", ""),
    path("Registered", "pipeward run -- CHILD", ""),
];

/// websocat splits a line that is longer than its buffer.
const WEBSOCAT_SERVER: &str = "websocat -t -E -B 70000000 ws-l:ADDRESS sh-c:CHILD";
const WEBSOCKET_SERVE: &str = "pipeward serve --listen ws://ADDRESS -- CHILD";

pub const WEBSOCKET_SERVER: &[Path] =
    &[path("websocat", "", WEBSOCAT_SERVER), path("pipeward", "", WEBSOCKET_SERVE)];

pub const WEBSOCKET_PAIR: &[Path] = &[
    path("websocat", "websocat -t -E -B 70000000 ws://ADDRESS", WEBSOCAT_SERVER),
    path("pipeward", "pipeward connect --drain-timeout 0s ws://ADDRESS", WEBSOCKET_SERVE),
];

pub const TCP_PAIR: &[Path] = &[
    path(
        "socat",
        "socat - TCP:ADDRESS,nodelay",
        "socat TCP-LISTEN:PORT,bind=127.0.0.1,fork,nodelay EXEC:CHILD",
    ),
    path("Plain", "pipeward connect tcp://ADDRESS", "pipeward serve --listen tcp://ADDRESS -- CHILD"),
    path(
        "Link",
        "pipeward connect --link tcp://ADDRESS",
        "pipeward serve --link --listen tcp://ADDRESS -- CHILD",
    ),
];

const HTTP_SERVE: &str = "pipeward serve --listen http://ADDRESS/mcp -- CHILD";

pub const HTTP: &[Path] = &[
    path("serve", "", HTTP_SERVE),
    path("connect and serve", "pipeward connect http://ADDRESS/mcp", HTTP_SERVE),
];

pub const RESTART: Path = path("Restart", "pipeward run --restart always --max-backoff 10ms -- CHILD", "");
pub const NODE: Path = path("Node", "node -e SCRIPT", "");
pub const IDLE_STOP: Path = path("Idle stop", "pipeward run --idle-stop 1s -- node -e SCRIPT", "");

/// The least that a server on Node can be. One on an SDK is larger, and would save more.
const SCRIPT: &str = r#"require("readline").createInterface(process.stdin).on("line", (line) =>
    console.log(JSON.stringify({ jsonrpc: "2.0", id: JSON.parse(line).id, result: {} })))"#;

/// The sidecars' home, with their state directory in it.
pub fn home() -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("bench-home")
}

pub fn spawn(template: &str, address: &str) -> Child {
    let this = std::env::current_exe().expect("this program's path");
    let child =
        [format!("./{}", this.file_name().expect("a file name").display()), crate::child::ARGUMENT.into()];
    let port = address.rsplit(':').next().unwrap_or_default();
    let fill = |word: &str| match word {
        "CHILD" => child.to_vec(),
        "SCRIPT" => vec![SCRIPT.into()],
        "pipeward" => vec![env!("CARGO_BIN_EXE_pipeward").into()],
        _ => vec![word.replace("CHILD", &child.join(" ")).replace("ADDRESS", address).replace("PORT", port)],
    };
    let words: Vec<String> = template.split(' ').flat_map(fill).collect();
    let mut command = Command::new(&words[0]);
    // Cargo's long library path would slow each exec, and pipeward's path has two more of those.
    command.args(&words[1..]).current_dir(this.parent().expect("a directory")).env_remove("LD_LIBRARY_PATH");
    command.env("HOME", home());
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    spawned.unwrap_or_else(|error| panic!("cannot start {}: {error}", words[0]))
}

pub const EXPORTER: Path = path("Exporter", "", "pipeward exporter --listen ADDRESS");

pub struct Server {
    pub process: Child,
    pub address: String,
}

impl Server {
    pub fn start(path: Path) -> Option<Self> {
        if path.server.is_empty() {
            return None;
        }
        let address =
            TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).expect("a port").to_string();
        let mut process = spawn(path.server, &address);
        while TcpStream::connect(&address).is_err() {
            assert!(process.try_wait().expect("a status").is_none(), "{} did not start", path.name);
            std::thread::sleep(Duration::from_millis(2));
        }
        Some(Self { process, address })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
