//! Prometheus metrics. A label's value is a constant of ours or one of a limited number of namespaces.

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

type Labels<const N: usize> = [(&'static str, &'static str); N];

type ByNamespace<const N: usize> = [(&'static str, String); N];

/// Both containers have all metrics, as the controller's serves reviews while the webhook's is down.
pub struct Metrics {
    registry: Registry,
    pub verdicts: Family<Labels<3>, Counter>,
    pub mutations: Family<Labels<1>, Counter>,
    pub rejected: Family<Labels<1>, Counter>,
    pub fail_opens: Family<Labels<1>, Counter>,
    pub timestamp_writes: Counter,
    pub timestamp_writes_saved: Counter,
    pub review_seconds: Family<Labels<1>, Histogram>,
    pub certificate_expiry: Gauge,
    pub lease_live: Gauge,
    pub leader: Gauge,
    pub pods: Family<Labels<1>, Gauge>,
    pub drain_seconds: Histogram,
    pub deadlines_hit: Family<Labels<1>, Counter>,
    pub drift_repaired: Family<Labels<1>, Counter>,
    pub put_back: Counter,
    pub pass_errors: Counter,
    pub requests: Family<ByNamespace<2>, Counter>,
    pub outcomes: Family<ByNamespace<3>, Counter>,
    pub unprotected_pods: Family<ByNamespace<1>, Gauge>,
    pub configuration_present: Family<Labels<1>, Gauge>,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("gracedelete");
        macro_rules! add {
            ($name:literal, $help:literal, $metric:expr) => {{
                let metric = $metric;
                registry.register($name, $help, metric.clone());
                metric
            }};
        }
        // A series that starts at zero lets `increase` see its first step.
        let counters = |label: &'static str, values: &[&'static str]| {
            let family = Family::<Labels<1>, Counter>::default();
            values.iter().for_each(|value| drop(family.get_or_create(&[(label, *value)])));
            family
        };
        let latency: fn() -> Histogram = || Histogram::new(exponential_buckets(0.000_1, 3.0, 11));
        Self {
            verdicts: add!("verdicts", "Deletes and evictions reviewed", Family::<Labels<3>, Counter>::default()),
            mutations: add!("mutations", "New pods reviewed", counters("result", &["protected", "skipped"])),
            rejected: add!("rejected_requests", "Requests that were not a review", counters("cause", &["path"])),
            fail_opens: add!(
                "fail_opens",
                "Reviews let through unprotected",
                counters("cause", &["internal_error", "no_controller"])
            ),
            timestamp_writes: add!("timestamp_writes", "Writes of the timestamp annotation", Counter::default()),
            timestamp_writes_saved: add!(
                "timestamp_writes_saved",
                "Writes that the throttle saved",
                Counter::default()
            ),
            review_seconds: add!(
                "review_duration_seconds",
                "Time to answer a review",
                Family::<Labels<1>, _>::new_with_constructor(latency)
            ),
            certificate_expiry: add!(
                "certificate_expiry_timestamp_seconds",
                "When the serving certificate expires",
                Gauge::default()
            ),
            lease_live: add!("lease_live", "1 while the webhook sees a working controller", Gauge::default()),
            leader: add!("leader", "1 on the controller that leads", Gauge::default()),
            pods: add!("pods", "Protected pods by phase, on the leader", Family::<Labels<1>, Gauge>::default()),
            drain_seconds: add!(
                "drain_duration_seconds",
                "Time from the first request to the delete",
                Histogram::new(exponential_buckets(1.0, 1.6, 18))
            ),
            deadlines_hit: add!(
                "deadlines_hit",
                "Waits that a time limit ended",
                counters("wait", &["hold", "replacement", "work"])
            ),
            drift_repaired: add!(
                "drift_repaired",
                "Objects put right",
                counters("object", &["pod", "secret", "configuration"])
            ),
            put_back: add!("put_back", "Requests that ended with the pod restored", Counter::default()),
            pass_errors: add!("pass_errors", "Passes over a pod that failed and were retried", Counter::default()),
            requests: add!(
                "requests",
                "Requests on record that have ended",
                Family::<ByNamespace<2>, Counter>::default()
            ),
            outcomes: add!(
                "outcomes",
                "Waits that have ended, by the outcome and the cause that the history lists",
                Family::<ByNamespace<3>, Counter>::default()
            ),
            unprotected_pods: add!(
                "unprotected_pods",
                "Opted-in pods that lack protection, on the leader",
                Family::<ByNamespace<1>, Gauge>::default()
            ),
            configuration_present: add!(
                "webhook_configuration_present",
                "1 while the webhook configuration exists, on the leader",
                Family::<Labels<1>, Gauge>::default()
            ),
            registry,
        }
    }

    /// The OpenMetrics text.
    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a String cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new()
    }
}

/// Adds one to the series of a one-label counter.
pub fn count(family: &Family<Labels<1>, Counter>, label: &'static str, value: &'static str) {
    family.get_or_create(&[(label, value)]).inc();
}
