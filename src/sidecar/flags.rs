//! The flags of `gracedelete wait` and `gracedelete pre-stop`.

use std::path::PathBuf;

use chrono::TimeDelta;

use crate::config::{
    duration::{self, unquote},
    wait_for::{self, LocalUrl, Work},
};

/// Under these aliases clap reads a list from one value, and not an item from each.
type WorkList = Vec<Work>;
type UrlList = Vec<LocalUrl>;

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// The port that the hooks call, on every address
    #[arg(long)]
    pub port: u16,
    /// The hooks call /PATH/CONTAINER
    #[arg(long, value_parser = parse_path)]
    pub path: String,
    /// The work to wait for, as in the annotation gracedelete.io/wait-for
    #[arg(long = "for", value_name = "WORK", value_parser = wait_for::parse)]
    pub work: Option<WorkList>,
    /// The URLs to POST to when the pod is deleted, as in the annotation gracedelete.io/notify
    #[arg(long, value_name = "URLS", value_parser = wait_for::parse_notify)]
    pub notify: Option<UrlList>,
    /// The ports whose connections count, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = |text: &str| unquote(text).parse::<u16>())]
    pub ports: Vec<u16>,
    /// The minimum time that a hook waits
    #[arg(long, default_value = "15s", value_name = "DURATION", value_parser = duration::parse)]
    pub drain_delay: TimeDelta,
    /// The maximum time that a hook waits for the work
    #[arg(long, default_value = "75s", value_name = "DURATION", value_parser = duration::parse)]
    pub deadline: TimeDelta,
    /// The file for the termination message, which says how the wait ended
    #[arg(long, default_value = "/dev/termination-log", value_name = "FILE")]
    pub termination_log: PathBuf,
    /// Ignored. It is stored in pods that 0.2.0 injected, which restart into this binary if their image tag is reused.
    #[arg(long, hide = true)]
    pub liveness: Vec<String>,
}

#[derive(Debug, clap::Args)]
pub struct PreStopFlags {
    /// The --port of the sidecar in this pod
    #[arg(long)]
    pub port: u16,
}

fn parse_path(text: &str) -> Result<String, &'static str> {
    let path = unquote(text).trim_matches('/');
    let valid = (1..=128).contains(&path.len()) && path.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    valid.then(|| path.to_owned()).ok_or("it must be 1 to 128 letters, digits, dashes and underscores")
}
