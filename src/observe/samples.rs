//! Metrics as plain data, which can be stored, and added up by a version that does not know them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// However many sidecars have ended, a family of their sum has this many values of its first label. Further ones are `other`.
const MAX_VALUES: usize = 256;

/// From a metric's name, without the prefix, to its labels as in `a=x,b=y`, to a value that is not 0. Seconds are
/// kept as microseconds: a sum of floats depends on their order, and a counter must not fall by even a hair.
pub type Families = BTreeMap<String, BTreeMap<String, u64>>;

/// How the samples of several sidecars make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sort {
    /// Summed, and kept after the end.
    Counter,
    /// The greatest, and kept after the end.
    Latest,
    /// Summed over those that run.
    Level,
    /// The greatest of those that run.
    Worst,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Samples {
    counters: Families,
    latest: Families,
    levels: Families,
    worst: Families,
}

impl Sort {
    pub const ALL: [Self; 4] = [Self::Counter, Self::Latest, Self::Level, Self::Worst];
}

impl Samples {
    pub fn families(&self, sort: Sort) -> &Families {
        [&self.counters, &self.latest, &self.levels, &self.worst][sort as usize]
    }

    fn families_mut(&mut self, sort: Sort) -> &mut Families {
        match sort {
            Sort::Counter => &mut self.counters,
            Sort::Latest => &mut self.latest,
            Sort::Level => &mut self.levels,
            Sort::Worst => &mut self.worst,
        }
    }

    pub fn add(&mut self, sort: Sort, name: &str, labels: &str, value: u64) {
        self.add_under(sort, name, labels, value, false);
    }

    fn add_under(&mut self, sort: Sort, name: &str, labels: &str, value: u64, is_capped: bool) {
        if value == 0 {
            return;
        }
        let families = self.families_mut(sort);
        if !families.contains_key(name) {
            families.insert(name.into(), BTreeMap::new());
        }
        let Some(family) = families.get_mut(name) else { return };
        let total = match family.get_mut(labels) {
            Some(total) => total,
            None => family.entry(if is_capped { capped(family, labels) } else { labels.into() }).or_default(),
        };
        *total = if matches!(sort, Sort::Counter | Sort::Level) {
            total.saturating_add(value)
        } else {
            value.max(*total)
        };
    }

    /// Only a sum that is stored may be capped. In one that is made anew for each scrape, which names are
    /// `other` would depend on the order, and that counter could fall.
    pub fn merge(&mut self, other: &Self, is_capped: bool) {
        for sort in Sort::ALL {
            for (name, family) in other.families(sort) {
                family
                    .iter()
                    .for_each(|(labels, &value)| self.add_under(sort, name, labels, value, is_capped));
            }
        }
    }

    /// Returns the sum of what the family had.
    pub fn remove(&mut self, sort: Sort, name: &str) -> u64 {
        self.families_mut(sort).remove(name).unwrap_or_default().into_values().fold(0, u64::saturating_add)
    }

    /// Forgets what holds only while a sidecar runs.
    pub fn retire(&mut self) {
        (self.levels, self.worst) = Default::default();
    }

    pub fn len(&self) -> usize {
        Sort::ALL.iter().flat_map(|&sort| self.families(sort).values()).map(BTreeMap::len).sum()
    }
}

fn capped(family: &BTreeMap<String, u64>, labels: &str) -> String {
    let first = |labels: &'_ str| labels.split(',').next().unwrap_or_default().to_owned();
    if family.len() >= MAX_VALUES {
        let own = first(labels);
        let is_known = family.contains_key(&own)
            || family.range(format!("{own},")..).next().is_some_and(|(next, _)| first(next) == own);
        if !is_known
            && family.keys().map(|labels| labels.split(',').next()).collect::<BTreeSet<_>>().len()
                >= MAX_VALUES
        {
            return format!("{}=other{}", own.split('=').next().unwrap_or_default(), &labels[own.len()..]);
        }
    }
    labels.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_peers_chose_are_capped_across_sidecars_and_nothing_is_lost() {
        let (mut all, mut one) = (Samples::default(), Samples::default());
        for (tool, outcome) in (0..1000).flat_map(|tool| [(tool, "ok"), (tool, "error")]) {
            one.add(Sort::Counter, "calls", &format!("tool=t{tool:03},outcome={outcome}"), 1);
        }
        all.merge(&one, true);
        let calls = &all.families(Sort::Counter)["calls"];
        assert_eq!(
            (calls.len(), calls["tool=other,outcome=ok"], calls["tool=t255,outcome=error"]),
            (514, 744, 1)
        );
    }
}
