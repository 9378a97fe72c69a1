//! The options of `connect` for a server on HTTP.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};

use crate::transport::Address;

const MAX_FILE: u64 = 64 << 10;
/// What frames a request, or differs from one to the next.
const RESERVED: [&str; 11] = [
    "accept",
    "accept-encoding",
    "connection",
    "content-length",
    "content-type",
    "last-event-id",
    "mcp-method",
    "mcp-name",
    "mcp-protocol-version",
    "mcp-session-id",
    "transfer-encoding",
];

// The values are judged here and not by clap, whose errors would quote them.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "HTTP")]
pub struct HttpClientOptions {
    /// A header to send, as in 'X-Team: blue'. May be repeated. Other users can read a command line, so give
    /// secrets in another way
    #[arg(long, value_name = "HEADER")]
    pub header: Vec<String>,

    /// A file of headers to send, one 'Name: value' to a line
    #[arg(long, value_name = "FILE")]
    pub header_file: Option<PathBuf>,

    /// A header whose value is that of an environment variable. May be repeated
    #[arg(long, value_name = "NAME=VARIABLE")]
    pub header_env: Vec<String>,

    /// A shell command that prints the bearer token. It is run again when the server answers 401
    #[arg(long, value_name = "CMD", conflicts_with = "token_file")]
    pub token_command: Option<String>,
}

impl HttpClientOptions {
    pub fn check(&self, address: Option<&Address>) -> Result<(), String> {
        let is_used = !(self.header.is_empty() && self.header_env.is_empty())
            || self.header_file.is_some()
            || self.token_command.is_some();
        if is_used && !address.is_some_and(Address::is_http) {
            return Err("the --header options and --token-command are for http:// and https://".into());
        }
        self.header.iter().try_for_each(|line| flag(line).map(drop))?;
        self.header_env.iter().try_for_each(|pair| variable(pair).map(drop))
    }

    /// For one name, a flag beats the environment, which beats the file.
    pub fn headers(&self, has_token: bool) -> Result<HeaderMap, String> {
        let mut headers = self.of_file()?;
        let from_environment = self.header_env.iter().map(|pair| {
            let (name, variable) = variable(pair)?;
            // A shell may have put the secret in the place of the variable's name.
            let about = |why| format!("cannot use --header-env for {name}: {why}");
            let text = std::env::var_os(variable).filter(|text| !text.is_empty());
            let text = text.ok_or_else(|| about("its variable is not set"))?;
            Ok((name.clone(), value(text.as_bytes()).map_err(about)?))
        });
        headers.extend(from_environment.collect::<Result<HeaderMap, String>>()?);
        headers.extend(self.header.iter().map(|line| flag(line)).collect::<Result<HeaderMap, String>>()?);
        if has_token && headers.contains_key(AUTHORIZATION) {
            return Err(
                "give either an Authorization header or a token, since the token goes in that header".into(),
            );
        }
        Ok(headers)
    }

    fn of_file(&self) -> Result<HeaderMap, String> {
        let Some(path) = &self.header_file else { return Ok(HeaderMap::new()) };
        let about = |why: String| format!("cannot use --header-file {}: {why}", path.display());
        let mut text = String::new();
        let size = File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_string(&mut text));
        if size.map_err(|error| about(error.to_string()))? as u64 > MAX_FILE {
            return Err(about("it may be 64 KiB at most".into()));
        }
        (1..)
            .zip(text.trim_start_matches('\u{feff}').lines().map(str::trim))
            .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
            .map(|(number, line)| header(line).map_err(|why| about(format!("line {number}: {why}"))))
            .collect()
    }
}

fn flag(line: &str) -> Result<(HeaderName, HeaderValue), String> {
    header(line).map_err(|why| format!("cannot use --header: {why}"))
}

fn variable(pair: &str) -> Result<(HeaderName, &str), String> {
    let about = |why: String| format!("cannot use --header-env: {why}");
    let (header, variable) = pair.split_once('=').ok_or_else(|| about("write it as Name=VARIABLE".into()))?;
    Ok((name(header).map_err(about)?, variable.trim()))
}

fn header(line: &str) -> Result<(HeaderName, HeaderValue), String> {
    let (before, after) = line.split_once(':').ok_or("write it as 'Name: value'")?;
    Ok((name(before)?, value(after.as_bytes())?))
}

fn name(text: &str) -> Result<HeaderName, String> {
    let name = HeaderName::try_from(text.trim()).map_err(|_| "that is no valid name for a header")?;
    if RESERVED.contains(&name.as_str()) { Err(format!("pipeward sets {name} itself")) } else { Ok(name) }
}

fn value(bytes: &[u8]) -> Result<HeaderValue, &'static str> {
    HeaderValue::from_bytes(bytes.trim_ascii()).map_err(|_| "a header's value may hold no control character")
}
