//! The client behind `connect`.
