//! A Kubernetes admission webhook that makes deleting a pod safe.
//!
//! The product is the `gracedelete` binary. This library serves its tests and is not a stable API.

pub mod cli;
pub mod cluster;
pub mod config;
pub mod controller;
pub mod deletion;
pub mod injection;
pub mod model;
pub mod plan;
pub mod sidecar;
pub mod telemetry;
pub mod tls;
pub mod webhook;

mod run;

pub use run::main;
