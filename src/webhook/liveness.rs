//! Whether a controller is working, judged by the heartbeat on its Lease.
//!
//! A missing heartbeat proves nothing while the watch is broken. So the timeout starts again with each working
//! connection, and an outage of the API server costs no hold. Only this process's clock is used.

use crate::{
    cluster::lease::{HEARTBEAT_TIMEOUT, Lease},
    model::Time,
};

#[derive(Debug, Default)]
pub struct Liveness {
    heartbeat: Option<Time>,
    /// When the current timeout started, or `None` while the watch is broken.
    observed_since: Option<Time>,
    /// A watch has outlasted the timeout without an error, so a later error does not revive the controller.
    has_expired: bool,
    has_read_lease: bool,
}

impl Liveness {
    pub fn is_known(&self) -> bool {
        self.has_read_lease
    }

    pub fn is_live(&self, now: Time) -> bool {
        self.heartbeat.is_some()
            && !self.has_expired
            && self.observed_since.is_none_or(|since| now < since + HEARTBEAT_TIMEOUT)
    }

    pub fn observe_lease(&mut self, lease: &Lease, now: Time) {
        self.has_read_lease = true;
        // A Lease that was deleted or emptied says nothing about its leader, who is about to restore it.
        let is_empty = lease.heartbeat().is_none() && lease.holder().is_none();
        if !is_empty && lease.heartbeat() != self.heartbeat {
            (self.heartbeat, self.observed_since, self.has_expired) = (lease.heartbeat(), Some(now), false);
        }
    }

    /// Called with `true` whenever a watch starts, and with `false` whenever one fails.
    pub fn observe_connection(&mut self, is_connected: bool, now: Time) {
        if is_connected {
            self.has_expired = !self.is_live(now);
            self.observed_since.get_or_insert(now);
        } else {
            self.observed_since = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, Debug)]
    enum Observation {
        Heartbeat,
        Connected,
        Disconnected,
    }
    use Observation::*;

    type Timeline = [(i64, Observation)];

    #[test]
    fn controller_is_given_up_only_after_a_whole_timeout_with_a_working_watch() {
        let at = |seconds| Time::from_timestamp(seconds, 0).unwrap();
        let cases: [(&Timeline, i64, bool); 9] = [
            (&[(0, Connected)], 1, false),
            (&[(0, Heartbeat), (0, Connected)], 24, true),
            (&[(0, Heartbeat), (0, Connected), (20, Connected)], 25, false),
            (&[(0, Heartbeat), (1, Disconnected)], 600, true),
            (&[(0, Heartbeat), (1, Disconnected), (21, Connected)], 45, true),
            (&[(0, Heartbeat), (1, Disconnected), (21, Connected)], 46, false),
            // The watch hung, and that was noticed after the timeout.
            (&[(0, Heartbeat), (1, Connected), (26, Disconnected), (30, Connected)], 50, true),
            (&[(0, Heartbeat), (40, Connected), (41, Disconnected), (50, Connected)], 51, false),
            (&[(0, Heartbeat), (40, Connected), (41, Heartbeat)], 65, true),
        ];
        for (observations, now, expected) in cases {
            let (mut liveness, mut lease) = (Liveness::default(), Lease::default());
            for &(time, observation) in observations {
                match observation {
                    Heartbeat => {
                        lease.set_heartbeat(Some(at(time)));
                        liveness.observe_lease(&lease, at(time));
                    }
                    Connected | Disconnected => liveness.observe_connection(matches!(observation, Connected), at(time)),
                }
            }
            assert_eq!(liveness.is_live(at(now)), expected, "{observations:?} at {now}");
        }
    }
}
