//! What the gateway has set in a session, for the one that replaces it: the log level, and subscriptions.

use bytes::Bytes;

use crate::wire::{Value, value_at};

const MAX_WISHES: usize = 1000;
const MAX_SIZE: usize = 8 << 10;

/// The requests, each with the resource that it is about. The log level has none.
#[derive(Default)]
pub struct Wishes(Vec<(Option<Vec<u8>>, Bytes)>);

impl Wishes {
    pub fn note(&mut self, request: &[u8]) {
        if request.len() > MAX_SIZE {
            return;
        }
        let text = |path| value_at(request, path).and_then(Value::text).map(Vec::from);
        let (resource, is_wanted) = match (text(&["method"]).as_deref(), text(&["params", "uri"])) {
            (Some(b"logging/setLevel"), _) => (None, true),
            (Some(b"resources/subscribe"), uri @ Some(_)) => (uri, true),
            (Some(b"resources/unsubscribe"), uri @ Some(_)) => (uri, false),
            _ => return,
        };
        self.0.retain(|(other, _)| *other != resource);
        if is_wanted && self.0.len() < MAX_WISHES {
            self.0.push((resource, Bytes::copy_from_slice(request)));
        }
    }

    pub fn requests(&self) -> Vec<Bytes> {
        self.0.iter().map(|(_, request)| request.clone()).collect()
    }
}
