//! Settings, their overrides on pods and namespaces, and the opt-in. No I/O and no clock.

pub mod duration;
pub mod opt_in;
pub mod overrides;
pub mod settings;
pub mod shell_images;
pub mod wait_for;
