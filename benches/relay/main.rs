//! pipeward beside a direct pipe and socat, in interleaved runs: `cargo bench`, or `cargo bench -- WORD`
//! for the rows with that word in their title. It needs socat on PATH.

mod child;
mod rows;
mod session;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use self::rows::{ROWS, Row};
use self::session::Path;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if arguments.first().is_some_and(|first| first == child::ARGUMENT) {
        // A closed pipe is how a row ends.
        return drop(child::serve());
    }
    let all_cores = sched_getaffinity(None).expect("this process's cores");
    let mut one_core = CpuSet::new();
    one_core.set((0..CpuSet::MAX_CPU).rfind(|&core| all_cores.is_set(core)).expect("a core"));

    println!(
        "| Median (least to most) | Direct | socat | pipeward | pipeward / socat |\n|---|---|---|---|---|"
    );
    for row in ROWS.iter().filter(|row| arguments.iter().all(|word| row.title.contains(word))) {
        let placements: &[_] = if row.also_pinned {
            &[(&one_core, ", one core"), (&all_cores, ", unpinned")]
        } else {
            &[(&all_cores, "")]
        };
        for (cores, placement) in placements {
            // Children inherit it.
            sched_setaffinity(None, cores).expect("setting the cores");
            println!("| {}{placement} | {} |", row.title, measure(row).join(" | "));
        }
    }
}

fn measure(row: &Row) -> Vec<String> {
    let mut samples = Path::ALL.map(|_| Vec::new());
    for _ in 0..row.runs {
        for (path, samples) in Path::ALL.into_iter().zip(&mut samples) {
            samples.extend((row.measure)(path));
        }
    }
    let medians = samples.each_mut().map(|samples| {
        samples.sort_by(f64::total_cmp);
        samples.get(samples.len() / 2).copied()
    });
    let cell = |(samples, median): (&Vec<f64>, Option<f64>)| {
        median.map_or(String::new(), |median| {
            format!("{} ({} to {})", short(median), short(samples[0]), short(samples[samples.len() - 1]))
        })
    };
    let ratio = medians[2]
        .zip(medians[1])
        .filter(|&(_, socat)| socat > 0.0)
        .map(|(pipeward, socat)| format!("{:.2}", pipeward / socat));
    samples.iter().zip(medians).map(cell).chain([ratio.unwrap_or_default()]).collect()
}

/// Three significant digits, or all before the point.
fn short(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}
