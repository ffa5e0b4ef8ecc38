//! `gracedelete wait`, the real binary, against servers on loopback.
//!
//! A wait that should end gets a long timeout, and the log says why it ended, so no test depends on speed.

mod connections;
mod fixtures;
mod hooks;
mod notify;
mod server;
mod urls;
