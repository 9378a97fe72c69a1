//! A legacy Streamable HTTP client, with a connection for each call in flight.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

type Connection = BufReader<TcpStream>;

pub struct Client {
    address: String,
    /// The header that names the session, once there is one.
    session: String,
    idle: Vec<Connection>,
    busy: VecDeque<Connection>,
}

impl Client {
    pub fn new(address: &str) -> Self {
        Self { address: address.into(), session: String::new(), idle: Vec::new(), busy: VecDeque::new() }
    }

    pub fn post(&mut self, body: &str) {
        let mut connection = self.idle.pop().unwrap_or_else(|| {
            let stream = TcpStream::connect(&self.address).expect("a connection");
            stream.set_nodelay(true).expect("no delay");
            BufReader::with_capacity(64 << 10, stream)
        });
        let kinds = "Accept: application/json, text/event-stream\r\nContent-Type: application/json";
        let request = format!(
            "POST /mcp HTTP/1.1\r\nHost: {}\r\n{kinds}\r\n{}Content-Length: {}\r\n\r\n{body}",
            self.address,
            self.session,
            body.len()
        );
        connection.get_mut().write_all(request.as_bytes()).expect("a write");
        self.busy.push_back(connection);
    }

    /// Reads the oldest answer, and returns its length.
    pub fn receive(&mut self) -> usize {
        let (mut connection, mut line, mut length) =
            (self.busy.pop_front().expect("a call"), String::new(), 0);
        connection.read_line(&mut line).expect("a status");
        assert!(line.starts_with("HTTP/1.1 200"), "{line}");
        while line != "\r\n" {
            line.clear();
            assert!(connection.read_line(&mut line).expect("a header") > 0);
            if let Some(number) = line.strip_prefix("content-length: ") {
                length = number.trim().parse().expect("a length");
            } else if line.starts_with("mcp-session-id") {
                self.session.clone_from(&line);
            }
        }
        let start = connection.fill_buf().expect("a body");
        assert!(
            memchr::memmem::find(&start[..start.len().min(64)], b"\"result\"").is_some(),
            "the call failed"
        );
        let count =
            std::io::copy(&mut connection.by_ref().take(length), &mut std::io::sink()).expect("a body");
        self.idle.push(connection);
        count as usize
    }
}
