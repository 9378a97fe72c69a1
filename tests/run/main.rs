//! `pipeward run` on real processes, pipes and sockets. Most children are short shell scripts.

mod backpressure;
mod child_ends;
mod command_line;
mod dirty_stdout;
mod framing;
mod ids_and_sizes;
mod processes;
mod real_client;
mod stdio;
mod support;
mod watching;
