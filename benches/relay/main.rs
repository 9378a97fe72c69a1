//! pipeward beside its peers, in interleaved runs: `cargo bench`, or `cargo bench -- WORD...` for the rows
//! with those words in their own or their table's title. It needs socat, websocat and node on PATH.

mod child;
mod healing;
mod host;
mod http;
mod paths;
mod rows;
mod session;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use self::paths::Path;
use self::rows::{Row, TABLES};

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if arguments.first().is_some_and(|first| first == child::ARGUMENT) {
        // A closed pipe is how a row ends.
        return drop(child::serve());
    }
    let all_cores = sched_getaffinity(None).expect("this process's cores");
    let mut one_core = CpuSet::new();
    one_core.set((0..CpuSet::MAX_CPU).rfind(|&core| all_cores.is_set(core)).expect("a core"));

    for table in TABLES {
        let is_wanted =
            |row: &&Row| arguments.iter().all(|word| row.title.contains(word) || table.title.contains(word));
        let names: Vec<&str> = table.paths.iter().map(|path| path.name).collect();
        if table.rows.iter().any(|row| is_wanted(&row)) {
            println!(
                "\n| {} | {} | Ratio |\n|{}",
                table.title,
                names.join(" | "),
                "---|".repeat(names.len() + 2)
            );
        }
        for row in table.rows.iter().filter(is_wanted) {
            let placements: &[_] = if row.also_pinned {
                &[(&one_core, ", one core"), (&all_cores, ", unpinned")]
            } else {
                &[(&all_cores, "")]
            };
            for (cores, placement) in placements {
                // Children inherit it.
                sched_setaffinity(None, cores).expect("setting the cores");
                println!("| {}{placement} | {} |", row.title, measure(row, table.paths).join(" | "));
            }
        }
    }
    sched_setaffinity(None, &all_cores).expect("setting the cores");
    for (title, measure) in [(healing::TITLE, healing::measure as fn()), (host::TITLE, host::measure)] {
        if arguments.iter().all(|word| title.contains(word)) {
            measure();
        }
    }
}

fn measure(row: &Row, paths: &[Path]) -> Vec<String> {
    let mut samples = vec![Vec::new(); paths.len()];
    for _ in 0..row.runs {
        for (&path, samples) in paths.iter().zip(&mut samples) {
            samples.extend((row.measure)(path));
        }
    }
    let cells: Vec<String> = samples.iter_mut().map(|samples| spread(samples)).collect();
    let medians: Vec<Option<f64>> =
        samples.iter().map(|samples| samples.get(samples.len() / 2).copied()).collect();
    let ratio = medians[paths.len() - 1]
        .zip(medians[paths.len() - 2])
        .filter(|&(_, peer)| peer > 0.0)
        .map(|(ours, peer)| format!("{:.2}", ours / peer));
    cells.into_iter().chain([ratio.unwrap_or_default()]).collect()
}

/// Sorts the samples, and gives their median, least and most.
fn spread(samples: &mut [f64]) -> String {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).map_or(String::new(), |&median| {
        format!("{} ({} to {})", short(median), short(samples[0]), short(samples[samples.len() - 1]))
    })
}

/// Three significant digits, or all before the point.
fn short(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}
