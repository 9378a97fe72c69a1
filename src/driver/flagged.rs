//! A waker that remembers being woken, so that rare events cost a message one load and not a poll each.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

pub struct Flagged(Arc<Flag>);

struct Flag {
    raised: AtomicBool,
    task: Waker,
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.raised.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

impl Flagged {
    pub fn new() -> Self {
        Self::for_task(Waker::noop())
    }

    /// The waker to poll with, if that is needed.
    #[inline]
    pub fn take(&mut self, cx: &Context<'_>) -> Option<Waker> {
        if !self.0.task.will_wake(cx.waker()) {
            *self = Self::for_task(cx.waker());
        }
        let raised = self.0.raised.load(Ordering::Relaxed) && self.0.raised.swap(false, Ordering::Acquire);
        raised.then(|| self.0.clone().into())
    }

    pub fn raise(&self) {
        self.0.raised.store(true, Ordering::Relaxed);
    }

    fn for_task(task: &Waker) -> Self {
        Self(Arc::new(Flag { raised: AtomicBool::new(true), task: task.clone() }))
    }
}
