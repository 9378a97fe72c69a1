//! What an MCP server has been told that a new one would have to be told again.

use std::cell::Cell;
use std::collections::BTreeMap;

use crate::dialect::{Recent, rpc};
use crate::wire::{Key, Value, printable, value_at};

/// The most that is remembered of a session's subscriptions.
const MAX_REMEMBERED: usize = 16 << 20;
const LISTS: [&str; 3] = ["tools", "prompts", "resources"];
const SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";

/// Which of `LISTS` announce their changes.
type Lists = [bool; 3];

/// What a request changes, if it succeeds.
#[derive(Clone, Debug)]
pub enum Intent {
    /// The whole request.
    Handshake(Vec<u8>),
    /// These two have the `params`.
    Level(Vec<u8>),
    Subscribe(Vec<u8>),
    Unsubscribe(Vec<u8>),
    /// The whole request, which is state for as long as it is open, and what a child has agreed to.
    Listen(Vec<u8>, Cell<Option<Lists>>),
}

impl Intent {
    pub fn of(method: &[u8], request: &[u8]) -> Option<Self> {
        let params = || value_at(request, &["params"]).map(|params| params.0.to_vec());
        Some(match method {
            b"initialize" => Self::Handshake(request.into()),
            b"logging/setLevel" => Self::Level(params()?),
            b"resources/subscribe" => Self::Subscribe(params()?),
            b"resources/unsubscribe" => Self::Unsubscribe(params()?),
            b"subscriptions/listen" => Self::Listen(request.into(), Cell::new(None)),
            _ => return None,
        })
    }

    pub fn weight(&self) -> usize {
        let (Self::Handshake(bytes)
        | Self::Level(bytes)
        | Self::Subscribe(bytes)
        | Self::Unsubscribe(bytes)
        | Self::Listen(bytes, _)) = self;
        bytes.len()
    }

    /// The request, if it can be sent to a new child even though the old one has read it.
    pub fn standing_request(&self) -> Option<&[u8]> {
        if let Self::Listen(request, _) = self { Some(request) } else { None }
    }

    /// A child has acknowledged this subscription. If one had before, returns what the gateway is to hear instead.
    pub fn acknowledged(&self, id: &[u8], notification: &[u8]) -> Option<Vec<Vec<u8>>> {
        let Self::Listen(_, agreed) = self else { return None };
        let agrees = |list| {
            value_at(notification, &["params", "notifications", &format!("{list}ListChanged")])
                == Some(Value::TRUE)
        };
        let before = agreed.replace(agreed.get().or(Some(LISTS.map(agrees))))?;
        Some(announcements(
            before,
            &rpc::fill(&format!(r#","params":{{"_meta":{{"{SUBSCRIPTION_ID}":@}}}}"#), &[id]),
        ))
    }
}

/// The subscription that a notification acknowledges, if it is one that does.
pub fn acknowledged_subscription<'a>(method: &[u8], notification: &'a [u8]) -> Option<Value<'a>> {
    (method == b"notifications/subscriptions/acknowledged")
        .then(|| value_at(notification, &["params", "_meta", SUBSCRIPTION_ID]))?
}

fn announcements(lists: Lists, more: &[u8]) -> Vec<Vec<u8>> {
    let changed = LISTS.iter().zip(lists).filter(|&(_, announces)| announces);
    changed
        .map(|(list, _)| {
            rpc::fill(
                r#"{"jsonrpc":"2.0","method":"notifications/@/list_changed"@}"#,
                &[list.as_bytes(), more],
            )
        })
        .collect()
}

#[derive(Debug)]
struct Handshake {
    request: Vec<u8>,
    version: Option<Vec<u8>>,
    lists: Lists,
}

#[derive(Debug, Default)]
pub struct Memory {
    /// Only in the legacy era.
    handshake: Option<Handshake>,
    initialized: bool,
    level: Option<Vec<u8>>,
    /// The `params` of each, by its URI.
    subscriptions: BTreeMap<Vec<u8>, Vec<u8>>,
    remembered: usize,
    /// Something could not be remembered, so a new child would not be the same.
    pub is_incomplete: bool,
    /// Those that the child has said are running. No open request stands for them.
    tasks: Recent,
}

impl Memory {
    pub fn succeeded(&mut self, intent: Intent, answer: &[u8]) {
        let uri =
            |params: &[u8]| value_at(params, &["uri"]).and_then(Value::text).unwrap_or_default().into_owned();
        match intent {
            Intent::Handshake(request) => {
                let announces = |list| {
                    value_at(answer, &["result", "capabilities", list, "listChanged"]) == Some(Value::TRUE)
                };
                self.handshake =
                    Some(Handshake { request, version: version_in(answer), lists: LISTS.map(announces) });
            }
            Intent::Level(params) => self.level = Some(params),
            Intent::Subscribe(params) if self.remembered + params.len() > MAX_REMEMBERED => {
                if !std::mem::replace(&mut self.is_incomplete, true) {
                    tracing::warn!(
                        "this child will not be replaced: its subscriptions are over the limit of 16 MiB"
                    );
                }
            }
            Intent::Subscribe(params) => {
                self.remembered += params.len();
                self.remembered -= self.subscriptions.insert(uri(&params), params).map_or(0, |old| old.len());
            }
            Intent::Unsubscribe(params) => {
                self.remembered -= self.subscriptions.remove(&uri(&params)).map_or(0, |old| old.len())
            }
            Intent::Listen(..) => {}
        }
    }

    pub fn gateway_notifies(&mut self, method: &[u8]) {
        self.initialized |= method == b"notifications/initialized";
    }

    /// Follows tasks through the child's results and notifications, where they stand alone or in a member `task`.
    pub fn child_says(&mut self, message: &[u8]) {
        // A task's record is small, and a large message is not worth searching.
        if message.len() > 64 << 10 || memchr::memmem::find(message, b"\"taskId\"").is_none() {
            return;
        }
        for path in [&["result", "task"][..], &["result"], &["params"]] {
            let Some(Value(task)) = value_at(message, path) else { continue };
            match (value_at(task, &["taskId"]), value_at(task, &["status"]).and_then(Value::text).as_deref())
            {
                (Some(id), Some(b"working" | b"input_required")) => self.tasks.insert(id),
                (Some(id), Some(_)) => self.tasks.remove(id),
                _ => {}
            }
            if let Some(id) = value_at(task, &["_meta", "io.modelcontextprotocol/related-task", "taskId"])
                .filter(|_| path == ["result"])
            {
                self.tasks.remove(id);
            }
        }
    }

    pub fn child_ended(&mut self) {
        self.tasks.clear();
    }

    /// Whether the child has something to do that no open request shows.
    pub fn keeps_child_busy(&self) -> bool {
        !self.subscriptions.is_empty() || !self.tasks.is_empty()
    }

    /// The request that a new child has to answer before it is sent anything else.
    pub fn handshake(&self) -> Option<&[u8]> {
        self.handshake.as_ref().map(|handshake| &handshake.request[..])
    }

    /// `None` if this is not the answer to that. Otherwise, what is wrong with it.
    pub fn judge(&self, id: Value<'_>, answer: &[u8]) -> Option<Result<(), String>> {
        let handshake = self
            .handshake
            .as_ref()
            .filter(|own| value_at(&own.request, &["id"]).map(Key::of) == Some(Key::of(id)))?;
        let shown = |version: &[u8]| printable(&version[..version.len().min(32)]);
        Some(match (version_in(answer), &handshake.version) {
            _ if value_at(answer, &["result"]).is_none() => Err("it refused the replayed handshake".into()),
            (new, Some(old)) if new.as_ref() != Some(old) => Err(format!(
                "it chose protocol version {}, and the session has {}",
                shown(&new.unwrap_or(b"none".into())),
                shown(old)
            )),
            _ => Ok(()),
        })
    }

    /// What follows the handshake. Each request gets a `new_id`.
    pub fn replay(&self, mut new_id: impl FnMut() -> Vec<u8>) -> Vec<Vec<u8>> {
        let initialized =
            self.initialized.then(|| br#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#.to_vec());
        let level = self.level.iter().map(|params| ("logging/setLevel", params));
        let requests = level.chain(self.subscriptions.values().map(|params| ("resources/subscribe", params)));
        let request = |(method, params): (&str, &Vec<u8>)| {
            rpc::fill(
                r#"{"jsonrpc":"2.0","id":@,"method":"@","params":@}"#,
                &[&new_id(), method.as_bytes(), params],
            )
        };
        initialized.into_iter().chain(requests.map(request)).collect()
    }

    /// What tells the gateway that its lists may be out of date.
    pub fn announcements(&self) -> Vec<Vec<u8>> {
        self.handshake
            .as_ref()
            .filter(|_| self.initialized)
            .map_or(Vec::new(), |handshake| announcements(handshake.lists, b""))
    }
}

fn version_in(answer: &[u8]) -> Option<Vec<u8>> {
    Some(value_at(answer, &["result", "protocolVersion"])?.text()?.into_owned())
}
