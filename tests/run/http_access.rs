//! `serve` on HTTP: what is refused before any child starts.

use serde_json::json;

use crate::support::http::*;
use crate::support::*;

const BEARER: &str = "Authorization: Bearer correct-horse";

fn guarded(options: &str) -> Run {
    server(HTTP, &format!("--token-file token {options}"), "echo >>spawned; serve")
        .file("token", "correct-horse\n")
        .start()
}

#[test]
fn a_stranger_starts_no_child_and_is_told_which_option_matters() {
    let server = guarded("--allow-host mcp.example.com:443");
    let cases = [
        ("Authorization: Bearer correct-hors", 401, "--token-file"),
        ("Host: rebound.example", 403, "--allow-host"),
        ("Origin: https://other.example", 403, "--allow-origin"),
        ("Origin: http://localhost:3000", 403, "--allow-origin"),
        ("Content-Type: text/plain", 415, "application/json"),
    ];
    for (header, status, hint) in cases {
        let response = server.post(&[BEARER, header], initialize());
        assert_eq!(
            (response.status, response.header("access-control-allow-origin")),
            (status, None),
            "{header}"
        );
        assert!(response.text().contains(hint), "{header}");
    }
    let status = |path: &str| Response::on(server.ask(&format!("GET {path}"), &[], "")).status;
    assert_eq!(
        ["/healthz", "/metrics", "/status", "/mcp", "/.well-known/x"].map(status),
        [200, 401, 401, 401, 404]
    );
    assert_eq!(server.file("spawned"), "");
    for host in ["Host: MCP.example.com:8443", "Host: [::1]:1", "Host: 10.0.0.7"] {
        assert_eq!(server.post(&[BEARER, host], initialize()).status, 200);
    }
    let shown = ["/metrics", "/status"]
        .map(|path| Response::on(server.ask(&format!("GET {path}"), &[BEARER], "")).text());
    assert!(
        shown[0].contains("pipeward_children")
            && !(shown.concat() + &server.file("stderr") + &server.file("journal")).contains("correct-hors")
    );
}

#[test]
fn a_page_on_an_allowed_origin_gets_through_its_preflight_and_reads_the_session() {
    let (server, origin) =
        (guarded("--allow-origin https://app.example.com"), "Origin: https://app.example.com");
    let asked = "Access-Control-Request-Headers: authorization, mcp-session-id, mcp-param-region";
    let preflight = Response::on(server.ask("OPTIONS /mcp", &[origin, asked], ""));
    assert_eq!(
        (preflight.status, preflight.header("access-control-allow-headers")),
        (204, asked.split(": ").nth(1))
    );
    let response = server.post(&[BEARER, origin], initialize());
    assert!(response.header("access-control-expose-headers").unwrap().contains("Mcp-Session-Id"));
    assert_eq!(
        [&preflight, &response].map(|response| response.header("access-control-allow-origin")),
        [origin.split(": ").nth(1); 2]
    );
}

#[test]
fn a_bad_body_or_header_is_refused_with_its_cause() {
    let server = guarded("--max-to-child 1KB");
    let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}});
    let modern =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a", "_meta": meta}})
            .to_string();
    let (version, method) = ("MCP-Protocol-Version: 2026-07-28", "Mcp-Method: tools/call");
    let cases: [(&[&str], String, u16, &str); 9] = [
        (&[], "{".into(), 400, "-32700"),
        (&[], String::new(), 400, "-32700"),
        (&[], "[]".into(), 400, "-32600"),
        (&[], r#"{"jsonrpc":"2.0","id":{},"method":"initialize"}"#.into(), 400, "-32600"),
        (&["Content-Length: 999999999999"], String::new(), 413, "--max-to-child"),
        (&[version, method], call(1).to_string(), 400, "-32602"),
        (&[method, "Mcp-Name: a"], modern.clone(), 400, "mcp-protocol-version is missing"),
        (&[version, method, "Mcp-Name: b"], modern.clone(), 400, r#""id":1,"error":{"code":-32020"#),
        (&["Mcp-Session-Id: x", "MCP-Protocol-Version: 1999-01-01"], call(1).to_string(), 400, "2025-11-25"),
    ];
    for (headers, body, status, hint) in cases {
        let response = server.post(&[&[BEARER], headers].concat(), &body);
        assert_eq!(response.status, status, "{body}");
        assert!(response.text().contains(hint), "{body}");
    }
    assert_eq!(server.file("spawned"), "");
}

#[test]
fn idle_connections_that_use_up_the_descriptors_lock_nobody_out() {
    let script = format!(r#"ulimit -n 64; exec "$PIPEWARD" serve --listen {HTTP} --log-level info -- cat"#);
    let server = setup("sh").args(&["-c", &script]).start();
    let _idle: Vec<_> = (0..70).map(|_| server.tcp()).collect();
    assert_eq!(Response::on(server.ask("GET /healthz", &[], "")).status, 200);
}
