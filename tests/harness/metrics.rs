//! The metrics that a replica can serve.

use gracedelete::telemetry::metrics::Metrics;

/// The OpenMetrics text, with every family in it.
pub fn all_served() -> String {
    let metrics = Metrics::new();
    // A family without a series is not rendered.
    drop(metrics.verdicts.get_or_create(&[("a", ""); 3]));
    drop(metrics.review_seconds.get_or_create(&[("a", "")]));
    drop(metrics.pods.get_or_create(&[("a", "")]));
    drop(metrics.requests.get_or_create(&[("a", String::new()), ("b", String::new())]));
    drop(metrics.outcomes.get_or_create(&["a", "b", "c"].map(|name| (name, String::new()))));
    drop(metrics.unprotected_pods.get_or_create(&[("a", String::new())]));
    drop(metrics.configuration_present.get_or_create(&[("a", "")]));
    metrics.render()
}
