//! Publishes a report as log lines, Events and counters.

use std::{cell::RefCell, collections::HashSet};

use super::{
    event_queue::EventQueue,
    requests::{PodEvent, Report, RequestEnd},
};
use crate::{
    cluster::events::{Event, Severity},
    telemetry::metrics::{Metrics, count},
};

const MAX_NAMESPACE_LABELS: usize = 500;
/// The label of all further namespaces. It is not a valid namespace name.
const OTHER_NAMESPACES: &str = "(other)";

/// Bounds the number of values of the `pod_namespace` label.
#[derive(Default)]
pub struct NamespaceLabels(HashSet<String>);

impl NamespaceLabels {
    pub fn get_label(&mut self, namespace: &str) -> String {
        if self.0.len() < MAX_NAMESPACE_LABELS && !self.0.contains(namespace) {
            self.0.insert(namespace.into());
        }
        self.0.get(namespace).map_or(OTHER_NAMESPACES, String::as_str).into()
    }
}

pub struct Publisher<'a> {
    events: EventQueue,
    metrics: &'a Metrics,
    labels: RefCell<NamespaceLabels>,
}

impl<'a> Publisher<'a> {
    pub fn new(events: EventQueue, metrics: &'a Metrics) -> Self {
        Self { events, metrics, labels: RefCell::default() }
    }

    pub fn publish_report(&self, report: &Report) {
        report.events.iter().for_each(|event| self.publish_event(report, event));
        let (namespace, pod) = (report.pod.namespace(), &*report.pod.name);
        let build_label = || ("pod_namespace", self.labels.borrow_mut().get_label(namespace));
        if let Some(end) = report.request_end {
            let outcome = match end {
                RequestEnd::Deleted { duration, has_timed_out } => {
                    self.metrics.drain_seconds.observe(duration.as_seconds_f64());
                    tracing::info!(namespace, pod, seconds = duration.num_seconds(), "deleted");
                    if has_timed_out { "deadline" } else { "deleted" }
                }
                RequestEnd::Restored => {
                    self.metrics.put_back.inc();
                    "put_back"
                }
            };
            self.metrics.requests.get_or_create(&[build_label(), ("outcome", outcome.into())]).inc();
        }
        if let Some(entry) = &report.entry {
            let (outcome, cause) = (entry.outcome.clone(), entry.cause.clone().unwrap_or_default());
            tracing::info!(namespace, pod, by = entry.by, outcome, cause, "a wait has ended");
            self.metrics.outcomes.get_or_create(&[build_label(), ("outcome", outcome), ("cause", cause)]).inc();
        }
    }

    fn publish_event(&self, Report { pod, time, .. }: &Report, event: &PodEvent) {
        let PodEvent { reason, message, cutoff, occasion } = event;
        let severity = if cutoff.is_some() { Severity::Warning } else { Severity::Normal };
        if !self.events.push(Event::new(pod, None, occasion, (severity, reason, message), *time)) {
            return;
        }
        let (namespace, pod, detail) = (pod.namespace(), &*pod.name, message);
        match cutoff {
            None => tracing::info!(namespace, pod, state = reason, detail, "changed state"),
            Some(_) => tracing::warn!(namespace, pod, detail, "a wait was cut short"),
        }
        if let Some(cutoff) = cutoff.filter(|cutoff| cutoff.cause.is_timeout()) {
            count(&self.metrics.deadlines_hit, "wait", cutoff.wait.into());
        }
    }
}
