//! The metrics, built from the tally when someone asks for them.

use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use super::gauges::Gauges;
use super::tally::{BUCKETS_MS, Histogram, Tally};
use crate::relay::{Direction, Dropped, ExitCause, Kind, Reason, StallCause, State};

pub fn render(transport: &str, tally: &Tally, gauges: &Gauges) -> String {
    let mut page = Families { transport, families: Vec::new() };

    page.begin("children", MetricType::GAUGE, "Children in each state.");
    for state in State::ALL {
        page.add(&[("state", state.as_str())], gauges.children[state as usize] as f64);
    }
    page.begin("requests_in_flight", MetricType::GAUGE, "Requests and turns of the gateway that are open.");
    page.add(&[], gauges.in_flight as f64);
    page.begin(
        "progress_age_seconds",
        MetricType::GAUGE,
        "Time without progress of the most starved open work.",
    );
    page.add(&[], gauges.progress_age.as_secs_f64());
    page.begin("stalls_total", MetricType::COUNTER, "Times that the child became stalled.");
    for cause in StallCause::ALL {
        page.add(&[("cause", cause.as_str())], tally.stalls[cause as usize] as f64);
    }
    page.begin("child_cpu_seconds_total", MetricType::COUNTER, "CPU time of the child's tree.");
    page.add(&[], tally.cpu.as_secs_f64());
    page.begin("child_memory_bytes", MetricType::GAUGE, "Resident memory of the child's tree.");
    page.add(&[], gauges.memory as f64);

    page.begin("messages_total", MetricType::COUNTER, "Messages written, pipeward's own included.");
    for direction in Direction::ALL {
        for kind in Kind::ALL {
            page.add(
                &[("direction", direction.as_str()), ("kind", kind.as_str())],
                tally.messages[direction][kind as usize] as f64,
            );
        }
    }
    page.begin("dropped_messages_total", MetricType::COUNTER, "Messages that were read and not passed on.");
    for direction in Direction::ALL {
        for cause in Dropped::ALL {
            page.add(
                &[("direction", direction.as_str()), ("cause", cause.as_str())],
                tally.dropped[direction][cause as usize] as f64,
            );
        }
    }
    page.begin("bytes_total", MetricType::COUNTER, "Bytes written.");
    page.add_directions(|direction| tally.bytes[direction] as f64);

    page.begin(
        "request_duration_seconds",
        MetricType::HISTOGRAM,
        "Time from a request of the gateway to its answer.",
    );
    for (method, histogram) in tally.durations.sorted() {
        page.add_histogram(&[("method", method)], histogram);
    }
    page.begin("failures_total", MetricType::COUNTER, "Requests that pipeward answered with an error.");
    for reason in Reason::ALL {
        page.add(&[("reason", reason.as_str())], tally.failures[reason as usize] as f64);
    }
    page.begin("child_exits_total", MetricType::COUNTER, "Children that ended.");
    for cause in ExitCause::ALL {
        page.add(&[("cause", cause.as_str())], tally.exits[cause as usize] as f64);
    }
    page.begin(
        "epipe_total",
        MetricType::COUNTER,
        "Messages from the gateway that found the child's stdin closed.",
    );
    page.add(&[], tally.epipe as f64);
    page.begin(
        "diverted_lines_total",
        MetricType::COUNTER,
        "Lines of the child's stdout that were moved to stderr.",
    );
    page.add(&[], tally.diverted_lines as f64);

    page.begin("queue_bytes", MetricType::GAUGE, "Bytes waiting to be written.");
    page.add_directions(|direction| gauges.queue_bytes[direction as usize] as f64);
    page.begin(
        "backpressure_seconds_total",
        MetricType::COUNTER,
        "Time for which a full queue kept pipeward from reading.",
    );
    page.add_directions(|direction| tally.backpressure[direction].as_secs_f64());

    page.begin("refused_connections_total", MetricType::COUNTER, "Connections that got no session.");
    for (cause, &count) in &tally.refusals {
        page.add(&[("cause", cause)], count as f64);
    }
    add_link(&mut page, tally, gauges);

    page.families.retain(|family| !family.get_metric().is_empty());
    TextEncoder::new().encode_to_string(&page.families).unwrap_or_default()
}

fn add_link(page: &mut Families<'_>, tally: &Tally, gauges: &Gauges) {
    page.begin("links", MetricType::GAUGE, "Sessions of the link, by whether they have a connection.");
    page.add(&[("state", "up")], gauges.links_up as f64);
    page.add(&[("state", "down")], gauges.links_down as f64);
    page.begin("chunks_total", MetricType::COUNTER, "Chunks of data sent or received over the link.");
    page.add_directions(|direction| tally.chunks[direction] as f64);
    for (name, help, count) in [
        ("link_resumes_total", "Times that the link came back.", tally.link_resumes),
        ("link_losses_total", "Sessions of the link that were given up.", tally.link_losses),
        (
            "link_stderr_dropped_bytes_total",
            "The child's stderr that the link had no room for.",
            tally.link_stderr_dropped,
        ),
    ] {
        page.begin(name, MetricType::COUNTER, help);
        page.add(&[], count as f64);
    }
    for (name, help, time) in [
        (
            "link_round_trip_seconds",
            "The last heartbeat's round trip, on the slowest link.",
            gauges.round_trip,
        ),
        (
            "scheduling_delay_seconds",
            "The longest that this process was late for a recent heartbeat.",
            gauges.delay,
        ),
        (
            "link_peer_delay_seconds",
            "The longest that another end says it was late for a recent heartbeat.",
            gauges.peer_delay,
        ),
    ] {
        page.begin(name, MetricType::GAUGE, help);
        page.add(&[], time.as_secs_f64());
    }
}

struct Families<'a> {
    transport: &'a str,
    families: Vec<MetricFamily>,
}

impl Families<'_> {
    /// Starts the family that the next samples belong to.
    fn begin(&mut self, name: &str, kind: MetricType, help: &str) {
        let mut family = MetricFamily::default();
        family.set_name(format!("pipeward_{name}"));
        family.set_field_type(kind);
        family.set_help(help.into());
        self.families.push(family);
    }

    fn add(&mut self, labels: &[(&str, &str)], value: f64) {
        // The encoder reads whichever of the two the family's type names.
        let (mut counter, mut gauge) = (proto::Counter::default(), proto::Gauge::default());
        counter.set_value(value);
        gauge.set_value(value);
        let mut metric = Metric::from_gauge(gauge);
        metric.set_counter(counter);
        self.push(labels, metric);
    }

    fn add_directions(&mut self, value: impl Fn(Direction) -> f64) {
        for direction in Direction::ALL {
            self.add(&[("direction", direction.as_str())], value(direction));
        }
    }

    fn add_histogram(&mut self, labels: &[(&str, &str)], histogram: &Histogram) {
        let mut total = 0;
        let buckets = BUCKETS_MS.iter().zip(histogram.counts).map(|(&bound, count)| {
            total += count;
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound as f64 / 1000.0);
            bucket.set_cumulative_count(total);
            bucket
        });
        let mut samples = proto::Histogram::default();
        samples.set_bucket(buckets.collect());
        samples.set_sample_count(histogram.counts.iter().sum());
        samples.set_sample_sum(histogram.sum.as_secs_f64());
        let mut metric = Metric::default();
        metric.set_histogram(samples);
        self.push(labels, metric);
    }

    fn push(&mut self, labels: &[(&str, &str)], mut metric: Metric) {
        let pairs =
            [("transport", self.transport)].into_iter().chain(labels.iter().copied()).map(|(name, value)| {
                let mut pair = LabelPair::default();
                pair.set_name(name.into());
                pair.set_value(value.into());
                pair
            });
        metric.set_label(pairs.collect());
        if let Some(family) = self.families.last_mut() {
            family.mut_metric().push(metric);
        }
    }
}
