//! Logs, metrics and probes.

pub mod admin;
pub mod log;
pub mod metrics;
