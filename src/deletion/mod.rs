//! Whether a delete or an eviction waits, and what happens to the pod meanwhile. No I/O and no clock.
//!
//! The webhook calls [`admission::admit_deletion`], which records a request on its pod. The controller calls
//! [`reconcile::reconcile_pod`], which moves that record through the phases in [`phase`].

pub mod admission;
pub mod api_results;
pub mod caller;
pub mod context;
pub mod cost;
pub mod expiry;
pub mod headroom;
pub mod holds;
pub mod karpenter;
pub mod kusionstack;
pub mod message;
pub mod outcome;
pub mod ownership;
pub mod patch;
pub mod phase;
pub mod reconcile;
pub mod rejoin;
pub mod replacement;
pub mod surge;
pub mod throttle;
pub mod verdict;
