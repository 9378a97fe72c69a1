//! Heartbeats: whether the peer is there, how far away it is, and whether this process itself runs on time.

use std::time::{Duration, Instant};

use super::record::{Ping, Pong};

const MIN_BEAT: Duration = Duration::from_millis(10);
/// After this many heartbeats of silence the carrier is dead.
const BEATS_TO_DEATH: u32 = 6;
/// A delay is reported for this many beats, so that a scrape sees it.
const DELAYS_KEPT: usize = 12;

#[derive(Debug)]
pub struct Pulse {
    origin: Instant,
    beat: Duration,
    silence_limit: Duration,
    next_beat: Instant,
    heard: Instant,
    delays: [Duration; DELAYS_KEPT],
    beats: usize,
    pub ping_due: bool,
    pub pong_due: Option<Pong>,
    pub round_trip: Option<Duration>,
    /// The peer's last ping.
    pub peer: Ping,
}

impl Pulse {
    pub fn new(own: Duration, peers: Duration, now: Instant) -> Self {
        let beat = own.min(peers).max(MIN_BEAT);
        Self {
            origin: now,
            beat,
            silence_limit: BEATS_TO_DEATH * own,
            next_beat: now + beat,
            heard: now,
            delays: Default::default(),
            beats: 0,
            ping_due: true,
            pong_due: None,
            round_trip: None,
            peer: Ping::default(),
        }
    }

    pub fn next_beat(&self) -> Instant {
        self.next_beat
    }

    /// If a beat is due, returns how late it is. That time was not the peer's silence.
    pub fn beat(&mut self, now: Instant) -> Option<Duration> {
        let late = now.checked_duration_since(self.next_beat)?;
        self.delays[self.beats % DELAYS_KEPT] = late;
        self.beats += 1;
        self.heard = now.min(self.heard + late);
        (self.next_beat, self.ping_due) = (now + self.beat, true);
        Some(late)
    }

    pub fn delay(&self) -> Duration {
        self.delays.into_iter().max().unwrap_or_default()
    }

    #[inline]
    pub fn heard(&mut self, now: Instant) {
        self.heard = now;
    }

    pub fn silence(&self, now: Instant) -> Duration {
        now - self.heard
    }

    /// Whether the peer has missed a beat.
    #[inline]
    pub fn is_quiet(&self, now: Instant) -> bool {
        now >= self.heard + 2 * self.beat
    }

    pub fn dead_at(&self) -> Instant {
        self.heard + self.silence_limit
    }

    /// A ping is numbered by its time, so none has to be remembered.
    pub fn ping(&self, now: Instant) -> Ping {
        let n = (now - self.origin).as_micros() as u64;
        Ping { n, delay_ms: self.delay().as_millis() as u64, ..Ping::default() }
    }

    pub fn pong(&mut self, pong: Pong, now: Instant) {
        self.round_trip = (now - self.origin).checked_sub(Duration::from_micros(pong.n)).or(self.round_trip);
    }
}
