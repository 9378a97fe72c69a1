//! `pipeward exporter`: the registry as one scrape target.

use std::process::ExitCode;

use crate::config::{self, LogOptions, StateOptions};

#[derive(Debug, clap::Args)]
pub struct Exporter {
    /// Where to serve /metrics, /healthz, /readyz and /status. A bare port means 127.0.0.1
    #[arg(long, value_name = "HOST:PORT", value_parser = config::address)]
    listen: String,
    #[command(flatten)]
    state: StateOptions,
    #[command(flatten)]
    log: LogOptions,
}

impl Exporter {
    pub fn main(&self) -> ExitCode {
        super::OWN_FAILURE.into()
    }
}
