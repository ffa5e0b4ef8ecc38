//! Log lines on standard error.

use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Only our own lines are kept: a library's may quote a response, and one response is the Secret.
pub fn init(level: tracing::Level, format: Format) {
    let layer = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let layer = match format {
        Format::Text => layer.boxed(),
        Format::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(Targets::new().with_target("gracedelete", level)).init();
}
