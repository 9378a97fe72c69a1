//! A client, connected to the child by one of the paths that are compared.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Path {
    Direct,
    Socat,
    Pipeward,
}

impl Path {
    pub const ALL: [Self; 3] = [Self::Direct, Self::Socat, Self::Pipeward];
}

pub struct Session {
    process: Child,
    queued: Vec<u8>,
    buffer: Vec<u8>,
    next_id: u64,
}

impl Session {
    pub fn start(path: Path) -> Self {
        let this = std::env::current_exe().expect("this program's path");
        let child =
            format!("./{} {}", this.file_name().expect("a file name").display(), crate::child::ARGUMENT);
        let words: Vec<String> = match path {
            Path::Direct => child.split(' ').map(String::from).collect(),
            Path::Socat => vec!["socat".into(), "-".into(), format!("EXEC:{child}")],
            Path::Pipeward => {
                let options = format!("run --metrics 127.0.0.1:0 --log-level error -- {child}");
                [env!("CARGO_BIN_EXE_pipeward")]
                    .into_iter()
                    .chain(options.split(' '))
                    .map(String::from)
                    .collect()
            }
        };
        let mut command = Command::new(&words[0]);
        // Cargo's long library path would slow each exec, and pipeward's path has two more of those.
        command
            .args(&words[1..])
            .current_dir(this.parent().expect("a directory"))
            .env_remove("LD_LIBRARY_PATH");
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let process = spawned.unwrap_or_else(|error| panic!("cannot start {}: {error}", words[0]));
        Self { process, queued: Vec::new(), buffer: vec![0; 1 << 16], next_id: 0 }
    }

    /// A session whose first call has been answered.
    pub fn ready(path: Path) -> Self {
        let mut session = Self::start(path);
        session.call("echo");
        session
    }

    pub fn call(&mut self, name: &str) -> usize {
        self.send(name, 1);
        let mut bytes = 0;
        loop {
            let (lines, count) = self.receive();
            bytes += count;
            if lines > 0 {
                return bytes;
            }
        }
    }

    /// Sends `count` calls in one write.
    pub fn send(&mut self, name: &str, count: usize) {
        self.queued.clear();
        (0..count).for_each(|_| self.queue(name));
        self.process.stdin.as_mut().expect("stdin").write_all(&self.queued).expect("a write");
    }

    /// Reads once, and returns how many lines ended and how many bytes came.
    pub fn receive(&mut self) -> (usize, usize) {
        let count = self.process.stdout.as_mut().expect("stdout").read(&mut self.buffer).expect("a read");
        let bytes = &self.buffer[..count];
        assert!(
            count > 0 && memchr::memmem::find(&bytes[..count.min(64)], b"\"error\"").is_none(),
            "the session failed"
        );
        (memchr::memchr_iter(b'\n', bytes).count(), count)
    }

    /// The relay's own processes: socat, or pipeward and its guardian.
    pub fn relay_pids(&self, path: Path) -> Vec<u32> {
        let pid = self.process.id();
        let children =
            std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).expect("a list of children");
        let guardian = children
            .split_whitespace()
            .filter(|_| path == Path::Pipeward)
            .map(|pid| pid.parse().expect("a pid"));
        [pid].into_iter().chain(guardian).collect()
    }

    fn queue(&mut self, name: &str) {
        self.next_id += 1;
        let id = self.next_id;
        writeln!(self.queued, r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{{"arguments":{{"text":"hello"}},"name":"{name}"}}}}"#).expect("room");
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        (self.process.stdin, self.process.stdout) = (None, None);
        let _ = self.process.wait();
    }
}
