//! The server behind `serve`.
