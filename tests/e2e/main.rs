//! The image and the chart on real kubelets. `tests/e2e/run.sh` runs these tests on a throwaway cluster.
//!
//! On another cluster with two schedulable nodes, such as the one in `kind.yaml`:
//!
//! ```sh
//! KUBECONFIG=FILE GRACEDELETE_E2E_CONTEXT=CURRENT_CONTEXT GRACEDELETE_E2E_IMAGE=REPOSITORY:TAG cargo test --test e2e
//! ```
//!
//! They install the chart there and leave it installed, and they label and cordon nodes while they run.
//! No assertion depends on speed: a pod turns Ready only when its test says so, and durations have lower bounds only.

#[path = "../harness/mod.rs"]
mod harness;
#[path = "../../examples/traffic/load.rs"]
mod load;

mod cluster;
mod delay;
mod drain;
mod image;
mod replace_first;
mod wait_for;
mod workload;
