//! What is measured.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::child::{FLOOD, LARGE};
use crate::paths::{self, Path};
use crate::session::Session;

pub struct Row {
    pub title: &'static str,
    pub runs: usize,
    pub also_pinned: bool,
    /// `None` where the path has nothing to measure.
    pub measure: fn(Path) -> Option<f64>,
}

const fn timed(title: &'static str, runs: usize, measure: fn(Path) -> Option<f64>) -> Row {
    Row { title, runs, also_pinned: true, measure }
}

const fn plain(title: &'static str, runs: usize, measure: fn(Path) -> Option<f64>) -> Row {
    Row { title, runs, also_pinned: false, measure }
}

/// The same rows on several paths. The ratio is that of the last path to the one before.
pub struct Table {
    pub title: &'static str,
    pub paths: &'static [Path],
    pub rows: &'static [Row],
}

pub const TABLES: &[Table] = &[
    Table { title: "stdio", paths: paths::STDIO, rows: STDIO },
    Table { title: "Registering", paths: paths::REGISTERING, rows: REGISTERING },
    Table { title: "WebSocket server", paths: paths::WEBSOCKET_SERVER, rows: WEBSOCKET },
    Table { title: "WebSocket, both ends", paths: paths::WEBSOCKET_PAIR, rows: WEBSOCKET },
    Table { title: "TCP, both ends", paths: paths::TCP_PAIR, rows: SOCKET },
    Table { title: "HTTP", paths: paths::HTTP, rows: HTTP },
];

const REGISTERING: &[Row] = &[
    timed("Start to first answer, ms", 101, start_up),
    timed("Round trip, µs", 9, round_trip),
    timed("64 in flight, thousand calls/s", 9, |path| rate(path, 0)),
];

/// No large result, since the client waits in vain for one of 4 MiB from websocat 1.14.
const WEBSOCKET: &[Row] = &[
    timed("Round trip, µs", 9, round_trip),
    timed("64 in flight, thousand calls/s", 5, |path| rate(path, 0)),
];

const HTTP: &[Row] = &[
    timed("Round trip, µs", 5, round_trip),
    timed("64 in flight, thousand calls/s", 3, |path| rate_of(path, 0, 50_000)),
    timed("64 MiB result, ms", 5, large_result),
    plain("Memory of serve at the peak of a 500 MB flood, MiB", 3, server_flood),
];

const SOCKET: &[Row] = &[
    timed("Round trip, µs", 9, round_trip),
    timed("64 in flight, thousand calls/s", 5, |path| rate(path, 0)),
    timed("64 MiB result, ms", 5, large_result),
];

const STDIO: &[Row] = &[
    timed("Round trip, µs", 9, round_trip),
    timed("64 in flight, thousand calls/s", 9, |path| rate(path, 0)),
    timed("64 in flight beside 100,000 open, thousand calls/s", 5, |path| rate(path, 100_000)),
    timed("64 MiB result, ms", 9, large_result),
    plain("Start to first answer, ms", 41, start_up),
    plain("Memory at the peak of a 64 MiB result, MiB", 3, |path| after_large(path, "VmHWM")),
    plain("Memory just after it, MiB", 3, |path| after_large(path, "VmRSS")),
    plain("Memory at the peak of a 500 MB flood, MiB", 3, flood),
    plain("Memory idle, PSS of each of 100, MiB", 3, idle_memory),
    plain("Wake-ups in 2 s idle", 3, wake_ups),
];

fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn round_trip(path: Path) -> Option<f64> {
    const CALLS: usize = 5000;
    let mut session = Session::ready(path);
    Some(seconds(|| (0..CALLS).for_each(|_| _ = session.call("echo"))) * 1e6 / CALLS as f64)
}

fn rate(path: Path, left_open: usize) -> Option<f64> {
    rate_of(path, left_open, 200_000)
}

fn rate_of(path: Path, left_open: usize, calls: usize) -> Option<f64> {
    let mut session = Session::ready(path);
    session.send("hold", left_open);
    session.call("echo");
    let elapsed = seconds(|| {
        let (mut answered, mut room) = (0, 64);
        while answered < calls {
            session.send("echo", room);
            room = session.receive().0;
            answered += room;
        }
    });
    Some(calls as f64 / elapsed / 1000.0)
}

fn large_result(path: Path) -> Option<f64> {
    let mut session = Session::ready(path);
    Some(seconds(|| assert!(session.call("large") > LARGE)) * 1000.0)
}

fn start_up(path: Path) -> Option<f64> {
    let mut session = None;
    Some(seconds(|| session = Some(Session::ready(path))) * 1000.0)
}

pub fn proc_value(pid: u32, file: &str, field: &str) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).expect("a /proc file");
    let value =
        text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next());
    value.and_then(|value| value.parse().ok()).expect("the field")
}

/// The sum of a field in a /proc file over the relay's processes.
fn total(session: &Session, path: Path, file: &str, field: &str) -> f64 {
    session.relay_pids(path).into_iter().map(|pid| proc_value(pid, file, field)).sum()
}

fn relayed(path: Path) -> Option<Session> {
    (path.client != "CHILD").then(|| Session::ready(path))
}

fn after_large(path: Path, field: &str) -> Option<f64> {
    let mut session = relayed(path)?;
    session.call("large");
    session.call("echo");
    Some(total(&session, path, "status", field) / 1024.0)
}

/// The client reads nothing for a second, and then all of it.
fn flooded(mut session: Session) -> Session {
    session.send("flood", 1);
    sleep(Duration::from_secs(1));
    let mut bytes = 0;
    while bytes < FLOOD - 1000 {
        bytes += session.receive().1;
    }
    session
}

fn flood(path: Path) -> Option<f64> {
    Some(total(&flooded(relayed(path)?), path, "status", "VmHWM") / 1024.0)
}

/// The benchmark's own HTTP client reads no event streams.
fn server_flood(path: Path) -> Option<f64> {
    let session = (!path.client.is_empty()).then(|| flooded(Session::ready(path)))?;
    Some(proc_value(session.server.as_ref()?.process.id(), "status", "VmHWM") / 1024.0)
}

fn idle_memory(path: Path) -> Option<f64> {
    let sessions: Vec<Session> = (0..100).map(|_| relayed(path)).collect::<Option<_>>()?;
    Some(
        sessions.iter().map(|session| total(session, path, "smaps_rollup", "Pss")).sum::<f64>()
            / 100.0
            / 1024.0,
    )
}

fn wake_ups(path: Path) -> Option<f64> {
    let session = relayed(path)?;
    let switches = |after| {
        sleep(Duration::from_millis(after));
        total(&session, path, "status", "voluntary_ctxt_switches")
    };
    let before = switches(500);
    Some(switches(2000) - before)
}
