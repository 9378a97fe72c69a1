//! The binary on real processes, pipes and sockets. Most children are short shell scripts.

mod access;
mod agents;
mod backpressure;
mod check;
mod child_ends;
mod command_line;
mod config;
mod dirty_stdout;
mod events;
mod framing;
mod healing;
mod host;
mod ids_and_sizes;
mod link;
mod link_cuts;
mod liveness;
mod processes;
mod real_client;
mod shim;
mod sockets;
mod spill;
mod stdio;
mod support;
mod watching;
