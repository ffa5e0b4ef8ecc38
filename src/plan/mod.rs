//! Forecasts of what workloads would get, and of the risks that remain. No I/O and no clock.
//!
//! It builds the pod that a workload would create next, and passes that to the rules that the webhook calls.

pub mod forecast;
pub mod input;
pub mod inventory;
pub mod node_drain;
pub mod patch;
pub mod placement;
pub mod resource_defaults;
pub mod risk;
pub mod rollout;
mod selector_index;
