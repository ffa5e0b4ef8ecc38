//! What clients see of an app, through a load balancer that learns of endpoints late.

use crate::{app::App, scenario::Ms};

/// Each state of an app's pods, with the time from which it held.
#[derive(Default)]
pub struct TrafficLog(Vec<(Ms, PodSets)>);

/// Bit sets, indexed by pod number.
#[derive(Clone, Copy, Default, PartialEq)]
struct PodSets {
    ready: u64,
    endpoints: u64,
    serving: u64,
    desired_count: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Harm {
    /// Time, weighted by the share of requests that were dropped.
    pub dropped: Ms,
    /// How long every request was dropped. For an app without a Service, how long no pod was working.
    pub downtime: Ms,
    /// The largest number of desired replicas that were not Ready.
    pub max_unready_count: u32,
}

impl App {
    pub fn log_traffic(&mut self, now: Ms) {
        let mut sets = PodSets { desired_count: self.get_desired_replicas(), ..PodSets::default() };
        for it in &self.pods {
            let to_bit = |is_member: bool| u64::from(is_member) << (it.number % u64::BITS);
            sets.ready |= to_bit(it.pod.is_ready());
            sets.endpoints |= to_bit(it.pod.ready.is_some_and(|ready| ready.is_true) && now < it.sigterm_at);
            sets.serving |= to_bit(it.is_serving(now));
        }
        // Terminating pods get requests only while there are no others.
        sets.endpoints = if sets.ready == 0 { sets.endpoints } else { sets.ready };
        if now == 0 {
            self.traffic.0.clear();
        }
        if self.traffic.0.last().is_none_or(|(_, last)| *last != sets) {
            self.traffic.0.push((now, sets));
        }
    }

    pub fn compute_harm(&self, balancer_lag: Ms) -> Harm {
        let log = &self.traffic.0;
        let get_sets = |time: Ms| log[log.partition_point(|(since, _)| *since <= time.max(0)) - 1].1;
        let mut times: Vec<_> = log.iter().flat_map(|(since, _)| [*since, since + balancer_lag]).collect();
        times.sort_unstable();
        let unready_counts = log.iter().map(|(_, sets)| sets.desired_count.saturating_sub(sets.ready.count_ones()));
        let mut harm = Harm { max_unready_count: unready_counts.max().unwrap_or(0), ..Harm::default() };
        for &[start, end] in times.array_windows().filter(|[start, _]| get_sets(*start).desired_count > 0) {
            let serving = get_sets(start).serving;
            let targets = if self.template.has_service { get_sets(start - balancer_lag).endpoints } else { serving };
            let [target_count, serving_count] = [targets, targets & serving].map(|set| Ms::from(set.count_ones()));
            harm.dropped += (end - start) - (end - start) * serving_count / target_count.max(1);
            harm.downtime += if serving_count == 0 { end - start } else { 0 };
        }
        harm
    }
}
