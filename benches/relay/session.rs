//! A client, connected to the child by one of the paths that are compared.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;

use tungstenite::protocol::WebSocketConfig;
use tungstenite::{Message, WebSocket};

use crate::paths::{Path, Server, spawn};

enum Client {
    Stdio(Child),
    WebSocket(Box<WebSocket<TcpStream>>),
    Http(crate::http::Client),
}

pub struct Session {
    client: Client,
    pub server: Option<Server>,
    queued: Vec<u8>,
    buffer: Vec<u8>,
    next_id: u64,
}

impl Session {
    pub fn start(path: Path) -> Self {
        let server = Server::start(path);
        let address = server.as_ref().map_or("", |server| &server.address);
        let client = if path.client.is_empty() && path.is_http() {
            Client::Http(crate::http::Client::new(address))
        } else if path.client.is_empty() {
            let stream = TcpStream::connect(address).expect("a connection");
            stream.set_nodelay(true).expect("no delay");
            let config = WebSocketConfig::default().max_message_size(None).max_frame_size(None);
            let opened =
                tungstenite::client::client_with_config(format!("ws://{address}"), stream, Some(config));
            Client::WebSocket(Box::new(opened.expect("an upgrade").0))
        } else {
            Client::Stdio(spawn(path.client, address))
        };
        Self { client, server, queued: Vec::new(), buffer: vec![0; 1 << 16], next_id: 0 }
    }

    /// A session whose first call has been answered.
    pub fn ready(path: Path) -> Self {
        if path.is_http() {
            return Self::initialized(path);
        }
        let mut session = Self::start(path);
        session.call("echo");
        session
    }

    /// The same, after a handshake.
    pub fn initialized(path: Path) -> Self {
        let mut session = Self::start(path);
        session.queued =
            br#"{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":"2025-11-25"}}"#
                .into();
        session.queued.push(b'\n');
        session.flush();
        session.receive();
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
        self.flush();
    }

    fn flush(&mut self) {
        match &mut self.client {
            Client::Stdio(process) => {
                process.stdin.as_mut().expect("stdin").write_all(&self.queued).expect("a write")
            }
            Client::Http(client) => {
                str::from_utf8(&self.queued).expect("text").lines().for_each(|line| client.post(line))
            }
            Client::WebSocket(socket) => {
                let lines = str::from_utf8(&self.queued).expect("text").lines();
                lines.for_each(|line| socket.write(Message::text(line)).expect("a write"));
                socket.flush().expect("a write");
            }
        }
    }

    /// Reads once, and returns how many lines ended and how many bytes came.
    pub fn receive(&mut self) -> (usize, usize) {
        let process = match &mut self.client {
            Client::Stdio(process) => process,
            Client::Http(client) => return (1, client.receive()),
            Client::WebSocket(socket) => return receive_messages(socket),
        };
        let count = process.stdout.as_mut().expect("stdout").read(&mut self.buffer).expect("a read");
        let bytes = &self.buffer[..count];
        assert!(
            count > 0 && memchr::memmem::find(&bytes[..count.min(64)], b"\"error\"").is_none(),
            "the session failed"
        );
        (memchr::memchr_iter(b'\n', bytes).count(), count)
    }

    /// Reads the one answer that is due, which is a failure.
    pub fn skip_failure(&mut self) {
        let Client::Stdio(process) = &mut self.client else { panic!("not on stdio") };
        let mut line = String::new();
        BufReader::new(process.stdout.as_mut().expect("stdout")).read_line(&mut line).expect("a read");
        assert!(line.contains("child_exited"), "not a failure: {line}");
    }

    pub fn pid(&self) -> u32 {
        let Client::Stdio(process) = &self.client else { panic!("not on stdio") };
        process.id()
    }

    /// The relay's own processes: socat, or pipeward and its guardian.
    pub fn relay_pids(&self, path: Path) -> Vec<u32> {
        let guardian = children(self.pid()).into_iter().filter(|_| path.client.starts_with("pipeward"));
        guardian.chain([self.pid()]).collect()
    }

    fn queue(&mut self, name: &str) {
        self.next_id += 1;
        let id = self.next_id;
        writeln!(self.queued, r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{{"arguments":{{"text":"hello"}},"name":"{name}"}}}}"#).expect("room");
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Client::Stdio(process) = &mut self.client {
            (process.stdin, process.stdout) = (None, None);
            let _ = process.wait();
        }
    }
}

/// None, if the process has ended.
pub fn children(pid: u32) -> Vec<u32> {
    let list = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    list.split_whitespace().map(|pid| pid.parse().expect("a pid")).collect()
}

/// Waits for one message, and takes all that have come with it, as one read of a pipe would.
fn receive_messages(socket: &mut WebSocket<TcpStream>) -> (usize, usize) {
    let first = socket.read().expect("a message").into_data();
    assert!(
        memchr::memmem::find(&first[..first.len().min(64)], b"\"result\"").is_some(),
        "the session failed"
    );
    socket.get_ref().set_nonblocking(true).expect("a flag");
    let rest = std::iter::from_fn(|| socket.read().ok());
    let total = rest.fold((1, first.len()), |(count, bytes), message| (count + 1, bytes + message.len()));
    socket.get_ref().set_nonblocking(false).expect("a flag");
    total
}
