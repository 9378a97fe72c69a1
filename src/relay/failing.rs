//! The failure of a single request, on an upstream that carries each by itself.

use std::time::Instant;

use super::Direction::ToChild;
use super::{Observer, Reason, Relay};
use crate::wire::Key;

impl<O: Observer> Relay<O> {
    /// Answers one request of the gateway's with a failure, unless it is no longer open.
    pub fn fail_request(&mut self, id: &Key, reason: Reason, text: &str, delivered: bool, now: Instant) {
        if let Some(work) = self.books.close(ToChild, id, now) {
            let cause = self.books.cause(reason, text);
            self.books.fail(ToChild, work, &cause, delivered);
        }
    }
}
