//! An HTTP client that leaves every header to the test. It speaks HTTP/1.0, so a body ends with its connection.

use serde_json::{Value, json};

use super::{Run, Stream};

pub const HTTP: &str = "http://127.0.0.1:0/mcp";
/// Answers `initialize`, and leaves the rest to what follows.
pub const OPENING: &str = "report $$; read -r _; answer 0; ";

pub struct Response {
    pub status: u16,
    head: String,
    pub body: Stream,
}

impl Run {
    /// Sends a request, and does not wait. A later header takes the place of an earlier one of its name.
    pub fn ask(&self, line: &str, headers: &[&str], body: impl ToString) -> Stream {
        let body = body.to_string();
        let length = format!("Content-Length: {}", body.len());
        let mut all = vec![
            "Host: localhost",
            "Accept: application/json, text/event-stream",
            "Content-Type: application/json",
            &length,
        ];
        for header in headers {
            all.retain(|other| other.split(':').next() != header.split(':').next());
            all.push(header);
        }
        let mut stream = Stream::new(self.tcp());
        stream.write(format!("{line} HTTP/1.0\r\n{}\r\n\r\n{body}", all.join("\r\n")).as_bytes());
        stream
    }

    pub fn post(&self, headers: &[&str], body: impl ToString) -> Response {
        Response::on(self.ask("POST /mcp", headers, body))
    }

    /// Returns the header that names the new session.
    pub fn open_session(&self) -> String {
        let response = self.post(&[], initialize());
        format!("Mcp-Session-Id: {}", response.header("mcp-session-id").expect("a session"))
    }

    pub fn ask_modern(&self, id: impl Into<Value>, method: &str, mut meta: Value) -> Stream {
        meta["io.modelcontextprotocol/protocolVersion"] = json!("2026-07-28");
        meta["io.modelcontextprotocol/clientCapabilities"] = json!({});
        let body = json!({"jsonrpc": "2.0", "id": id.into(), "method": method, "params": {"_meta": meta}});
        self.ask("POST /mcp", &["MCP-Protocol-Version: 2026-07-28", &format!("Mcp-Method: {method}")], body)
    }
}

pub fn initialize() -> Value {
    json!({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": {"protocolVersion": "2025-11-25"}})
}

impl Response {
    #[track_caller]
    pub fn on(mut body: Stream) -> Self {
        let head = String::from_utf8(body.until(b"\r\n\r\n")).unwrap();
        Self { status: head[9..12].parse().unwrap(), head, body }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn text(mut self) -> String {
        String::from_utf8(self.body.rest()).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        assert_eq!(self.header("content-type"), Some("application/json"));
        serde_json::from_str(&self.text()).unwrap()
    }

    /// The id and the data of the next event that has data.
    #[track_caller]
    pub fn event(&mut self) -> (String, String) {
        loop {
            let event = String::from_utf8(self.body.until(b"\n\n")).unwrap();
            let field = |name: &str| event.lines().find_map(|line| line.strip_prefix(name)).map(String::from);
            if let Some(data) = field("data: ") {
                return (field("id: ").unwrap_or_default(), data);
            }
        }
    }

    #[track_caller]
    pub fn message(&mut self) -> Value {
        serde_json::from_str(&self.event().1).unwrap()
    }
}
