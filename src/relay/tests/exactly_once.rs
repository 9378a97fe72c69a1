//! Under any order of events, each request is answered once and `delivered: false` is true.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::sim::{Sim, answer, call, settings};
use super::spill::Memory;
use crate::relay::Direction::{ToChild, ToGateway};
use crate::relay::{DialectChoice, OnStall, Settings, Timeouts};
use crate::sys::Status;
use crate::wire::testing::seeded;

const LIMIT: usize = 2000;

#[derive(Clone, Copy, Debug)]
enum Style {
    Plain,
    Oversize,
    LoggedFirst,
    Broken,
    BrokenThenPlain,
    Batch,
}

#[derive(Clone, Debug)]
enum Step {
    Call { padding: usize },
    Batch(usize),
    Cancel(prop::sample::Index),
    GatewayReads(usize),
    GatewayEof,
    ChildReads(usize),
    ChildAnswers(prop::sample::Index, Style),
    ChildChatters,
    ChildClosesStdin,
    ChildClosesStdout,
    ChildExits,
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    use Style::*;
    let style =
        proptest::sample::select(vec![Plain, Plain, Oversize, LoggedFirst, Broken, BrokenThenPlain, Batch]);
    prop_oneof![
        20 => prop_oneof![Just(0), 0..400usize, Just(LIMIT)].prop_map(|padding| Step::Call { padding }),
        4 => (1..4usize).prop_map(Step::Batch),
        3 => any::<prop::sample::Index>().prop_map(Step::Cancel),
        10 => (1..2000usize).prop_map(Step::GatewayReads),
        20 => (1..500usize).prop_map(Step::ChildReads),
        20 => (any::<prop::sample::Index>(), style).prop_map(|(which, style)| Step::ChildAnswers(which, style)),
        3 => Just(Step::ChildChatters),
        10 => prop_oneof![1..150u64, 400..1200u64].prop_map(Step::Wait),
        1 => Just(Step::GatewayEof),
        1 => Just(Step::ChildClosesStdin),
        1 => Just(Step::ChildClosesStdout),
        1 => Just(Step::ChildExits),
    ]
}

struct World {
    sim: Sim,
    sent: u64,
    cancelled: BTreeSet<u64>,
    /// All that the child has read, and the ids of the requests in it that it has answered.
    read: Vec<u8>,
    answered: BTreeSet<u64>,
    gateway_ended: bool,
    stdout_closed: bool,
    exited: bool,
}

fn members(line: &str) -> Vec<Value> {
    match serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}")) {
        Value::Array(members) => members,
        single => vec![single],
    }
}

impl World {
    fn next_call(&mut self, padding: usize) -> Value {
        self.sent += 1;
        let mut request = call(self.sent);
        request["params"] = json!({"padding": "x".repeat(padding)});
        request
    }

    /// The requests that the child has read in full. Panics if it got half a message and then another.
    fn seen(&self) -> Vec<u64> {
        let whole = str::from_utf8(&self.read).unwrap().rsplit_once('\n').unwrap_or_default().0;
        whole.lines().flat_map(members).filter_map(|message| message["id"].as_u64()).collect()
    }

    fn answer(&mut self, which: prop::sample::Index, style: Style) {
        let open: Vec<u64> = self.seen().into_iter().filter(|id| !self.answered.contains(id)).collect();
        let ids = match style {
            _ if open.is_empty() => return,
            Style::Batch => open,
            _ => vec![*which.get(&open)],
        };
        self.answered.extend(&ids);
        let plain = answer(ids[0]).to_string();
        let broken = format!(r#"{{"jsonrpc":"2.0","id":{},"result":{{"a":"cut"#, ids[0]);
        let text = match style {
            Style::Plain => plain,
            Style::Oversize => {
                json!({"jsonrpc": "2.0", "id": ids[0], "result": {"a": "x".repeat(LIMIT)}}).to_string()
            }
            Style::LoggedFirst => format!("sending {plain}\n{plain}"),
            Style::Broken => broken,
            Style::BrokenThenPlain => format!("{broken}\n{plain}"),
            Style::Batch => Value::from_iter(ids.into_iter().map(answer)).to_string(),
        };
        self.sim.write(ToGateway, &(text + "\n"));
    }

    fn take(&mut self, step: Step) {
        let gateway_can_send =
            !self.gateway_ended && !self.sim.has_left() && self.sim.relay.wants_input(ToChild);
        let child_can_send = !self.stdout_closed && !self.exited;
        match step {
            Step::Call { padding } if gateway_can_send => {
                let request = self.next_call(padding);
                self.sim.gateway_sends(request);
            }
            Step::Batch(count) if gateway_can_send => {
                let batch = (0..count).map(|_| self.next_call(0)).collect();
                self.sim.gateway_sends(batch);
            }
            Step::Cancel(which) if gateway_can_send && self.sent > 0 => {
                let id = which.index(self.sent as usize) as u64 + 1;
                self.cancelled.insert(id);
                self.sim.gateway_sends(json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}}));
            }
            Step::GatewayEof if gateway_can_send => {
                self.gateway_ended = true;
                self.sim.end(ToChild);
            }
            Step::GatewayReads(count) => self.sim.gateway_appetite += count,
            Step::ChildReads(count) if !self.sim.child.stdin_closed => {
                let pipe = &mut self.sim.child.pipe;
                self.read.extend(pipe.drain(..count.min(pipe.len())));
            }
            Step::ChildAnswers(which, style) if child_can_send => self.answer(which, style),
            Step::ChildChatters if child_can_send && self.sent > 0 => {
                self.sim.write(ToGateway, "[info] {\"id\":1}\n")
            }
            Step::ChildClosesStdin if !self.exited => self.sim.child_closes_stdin(),
            Step::ChildClosesStdout if child_can_send && self.sim.unread[ToGateway].is_empty() => {
                self.stdout_closed = true;
                self.sim.end(ToGateway);
            }
            Step::ChildExits if !self.exited => {
                self.exited = true;
                self.sim.child_exits(Status::Code(1));
            }
            Step::Wait(millis) => self.sim.wait(millis),
            _ => {}
        }
        self.sim.run();
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn each_request_is_answered_exactly_once(steps in proptest::collection::vec(step(), 0..80), max_queue in prop_oneof![Just(1usize), 500..20_000usize], auto: bool, stall in proptest::option::of(100..2000u64), request in proptest::option::of(100..2000u64), kill: bool, spills: bool) {
        let dialect = if auto { DialectChoice::Auto } else { DialectChoice::Fixed(crate::dialect::ALL[0]) };
        let timeouts = Timeouts { stall: stall.map(Duration::from_millis), busy: None, request: request.map(Duration::from_millis) };
        let on_stall = if kill { OnStall::Kill } else { OnStall::Fail };
        let spill = spills.then(|| Arc::new(Memory::new(usize::MAX)) as _);
        let mut sim = Sim::new(Settings { dialect, spill, timeouts, on_stall, max_queue, max_to_child: LIMIT as u64, max_to_gateway: LIMIT as u64, ..settings() });
        (sim.pipe_capacity, sim.gateway_appetite) = (300, 0);
        let mut world = World { sim, sent: 0, cancelled: BTreeSet::new(), read: Vec::new(), answered: BTreeSet::new(), gateway_ended: false, stdout_closed: false, exited: false };
        for step in steps.into_iter().chain([Step::ChildExits, Step::GatewayReads(1 << 30), Step::Wait(2000)]) {
            world.take(step);
        }
        prop_assert!(world.sim.has_left());

        let mut answers: BTreeMap<u64, Vec<Value>> = BTreeMap::new();
        for message in world.sim.received_text().lines().flat_map(members) {
            answers.entry(message["id"].as_u64().unwrap()).or_default().push(message);
        }
        let read = String::from_utf8(world.read).unwrap();
        for id in 1..=world.sent {
            let answers = answers.remove(&id).unwrap_or_default();
            prop_assert!(answers.len() == 1 || (answers.is_empty() && world.cancelled.contains(&id)), "{id}: {answers:?}");
            if answers.iter().any(|answer| answer["error"]["data"]["delivered"] == false) {
                prop_assert!(!read.contains(&format!("\"id\":{id},")), "{id} was read");
            }
        }
        prop_assert!(answers.is_empty());
    }
}
