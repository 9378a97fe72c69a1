//! rmcp, the official Rust SDK, on both sides. The child is a relay of `cat`s to a server in this process.

use std::os::unix::net::UnixStream;

use rmcp::model::*;
use rmcp::service::{RequestContext, ServiceError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use rustix::process::Signal;
use serde_json::json;
use tokio::net::unix::pipe;

use crate::support::*;

/// `repeat` returns as many bytes as asked for. `crash` kills the child and never answers.
struct Server {
    child: i32,
}

impl ServerHandler for Server {
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if request.name == "crash" {
            signal(self.child, Signal::KILL);
            return std::future::pending().await;
        }
        let size = request.arguments.unwrap()["size"].as_u64().unwrap();
        Ok(CallToolResult::success(vec![ContentBlock::text("x".repeat(size as usize))]).into())
    }
}

#[tokio::test]
async fn calls_work_and_failures_are_raised_as_errors() {
    let script = "report $$; read -r first; echo 'Starting up'; echo \"$first\" >&3; cat <&3 & exec cat >&3";
    let mut run = pipeward("--name demo --max-to-gateway 2MiB", script).start();
    let child = run.pids()[0];
    let side = tokio::net::UnixStream::from_std(UnixStream::from(run.side.fd.try_clone().unwrap())).unwrap();
    let output = pipe::Receiver::from_owned_fd(run.stdout.take().unwrap().fd).unwrap();
    let input = pipe::Sender::from_owned_fd(run.stdin.take().unwrap().fd).unwrap();

    let session = async {
        let (_server, client) = tokio::join!(Server { child }.serve(side), ().serve((output, input)));
        let client = client.unwrap();
        let call = |tool: &'static str, size: usize| {
            client.call_tool(
                CallToolRequestParams::new(tool)
                    .with_arguments(json!({"size": size}).as_object().unwrap().clone()),
            )
        };
        let raised = |result: Result<CallToolResult, ServiceError>| match result {
            Err(ServiceError::McpError(error)) if error.code.0 == -31000 => error,
            other => panic!("{other:?}"),
        };

        assert!(raised(call("repeat", 3 << 20).await).message.contains("--max-to-gateway"));
        assert_eq!(call("repeat", 1 << 20).await.unwrap().content[0].as_text().unwrap().text.len(), 1 << 20);
        let error = raised(call("crash", 0).await);
        assert!(error.message.starts_with("demo: child killed by SIGKILL after "), "{error:?}");
        assert_eq!(error.data.unwrap()["stderr"], "Starting up");
    };
    tokio::time::timeout(PATIENCE, session).await.unwrap();
    assert_eq!(run.wait().end(), "signal 9");
}
