//! Slim Kubernetes objects, their decoding, and a snapshot of a cluster. No I/O and no clock.

pub mod budget;
pub mod container;
mod decode;
pub mod history;
pub mod hook;
pub mod keys;
pub mod labels;
pub mod namespace;
pub mod node;
pub mod pod;
pub mod record;
pub mod record_format;
pub mod resources;
pub mod service;
pub mod snapshot;
pub mod workload;

/// A point in time, by the clock of whoever recorded it.
pub type Time = chrono::DateTime<chrono::Utc>;
