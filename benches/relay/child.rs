//! A server that is never the bottleneck. The `name` of a call says what to do.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::fd::AsFd;

pub const ARGUMENT: &str = "be-the-child";
pub const LARGE: usize = 64 << 20;
pub const FLOOD: usize = 500_000_000;
const CHUNK: usize = 64 << 10;

pub fn serve() -> io::Result<()> {
    let mut input = BufReader::with_capacity(CHUNK, File::from(io::stdin().as_fd().try_clone_to_owned()?));
    let mut output = BufWriter::with_capacity(CHUNK, File::from(io::stdout().as_fd().try_clone_to_owned()?));
    let mut line = Vec::new();
    while input.read_until(b'\n', &mut line)? > 0 {
        // `Session::queue` puts the id at a fixed place and the name last.
        let mut from_end = line.rsplit(|&byte| byte == b'"');
        let (name, id) = (
            from_end.nth(1).unwrap_or_default(),
            line[22..].split(|&byte| byte == b',').next().unwrap_or_default(),
        );
        match name {
            b"hold" => {}
            b"crash" => std::process::exit(1),
            b"flood" => {
                let notification = format!(
                    "{{\"jsonrpc\":\"2.0\",\"method\":\"notifications/message\",\"params\":\"{}\"}}\n",
                    "x".repeat(937)
                );
                (0..FLOOD / notification.len())
                    .try_for_each(|_| output.write_all(notification.as_bytes()))?;
            }
            _ => {
                output.write_all(br#"{"jsonrpc":"2.0","id":"#)?;
                output.write_all(id)?;
                output.write_all(br#","result":{"content":[{"type":"text","text":"hello"#)?;
                if name == b"large" {
                    let chunk = vec![b'x'; CHUNK];
                    (0..LARGE / CHUNK).try_for_each(|_| output.write_all(&chunk))?;
                }
                output.write_all(b"\"}]}}\n")?;
            }
        }
        line.clear();
        if input.buffer().is_empty() {
            output.flush()?;
        }
    }
    Ok(())
}
