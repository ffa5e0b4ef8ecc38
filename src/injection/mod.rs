//! What a new pod gets, and the patch that applies it. No I/O and no clock.

pub mod delay;
pub mod mutation;
pub mod patch;
pub mod protection;
pub mod record;
pub mod sidecar;
pub mod staleness;
pub mod startup_probe;
pub mod traffic;
