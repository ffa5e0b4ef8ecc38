//! The cluster's settings, and their values for one pod.

use std::str::FromStr;

use chrono::TimeDelta;
use serde::Deserialize;
use serde_json::{Map, Value};
use wildmatch::WildMatch;

use super::{duration::unquote, shell_images::ShellImages};
use crate::model::resources::ResourceRequirements;

/// The settings that the rules depend on.
#[derive(Clone, Debug)]
pub struct Settings {
    pub interval: TimeDelta,
    pub drain_delay: TimeDelta,
    pub deadline: TimeDelta,
    pub max_deadline: TimeDelta,
    pub drain_by: DrainBy,
    pub replace_first: ReplaceFirst,
    pub add_startup_probe: bool,
    pub shell_images: ShellImages,
    pub pass_through_users: Vec<WildMatch>,
    /// The user that gracedelete itself calls the API server as.
    pub own_user: String,
    pub sidecar: Option<SidecarTemplate>,
    pub sidecar_port: u16,
}

/// The container that `wait-for` and `notify` inject, before it is fitted to a pod.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SidecarTemplate {
    pub resources: ResourceRequirements,
    pub security_context: Map<String, Value>,
    /// The image and any other field, which are copied unchanged.
    #[serde(flatten)]
    pub other_fields: Map<String, Value>,
}

/// Which pods get the shutdown delay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum DrainBy {
    /// Those that receive traffic which another pod can take over.
    Auto,
    /// All that do not run to completion.
    Sleep,
}

/// Which pods wait for a replacement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum ReplaceFirst {
    #[strum(to_string = "auto")]
    Auto,
    #[strum(to_string = "true")]
    Always,
    #[strum(to_string = "false")]
    Never,
}

/// The settings with the annotations of one pod and of its namespace applied.
#[derive(Debug, PartialEq, Eq)]
pub struct PodSettings {
    pub drain_delay: TimeDelta,
    pub deadline: TimeDelta,
    /// `deadline` comes from an annotation.
    pub own_deadline: bool,
    pub drain_by: DrainBy,
    pub replace_first: ReplaceFirst,
    pub add_startup_probe: bool,
    /// One line for each annotation that was not applied as written.
    pub warnings: Vec<String>,
}

impl Settings {
    /// Whether `user` is never refused.
    pub fn passes_through(&self, user: &str) -> bool {
        self.pass_through_users.iter().any(|pattern| pattern.matches(user))
    }
}

fn equals_keyword(text: &str, keyword: &str) -> bool {
    unquote(text).eq_ignore_ascii_case(keyword)
}

/// Parses the spellings that YAML has had for true and false.
pub fn parse_boolean(text: &str) -> Result<bool, &'static str> {
    let keywords = [("true", true), ("yes", true), ("on", true), ("false", false), ("no", false), ("off", false)];
    let value = keywords.into_iter().find_map(|(keyword, value)| equals_keyword(text, keyword).then_some(value));
    value.ok_or("it must be true or false")
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DrainByError {
    #[error("the readiness gate was removed in 0.3.0; replace gate with sleep")]
    Gate,
    #[error("it must be auto or sleep")]
    Unknown,
}

impl FromStr for DrainBy {
    type Err = DrainByError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match unquote(text).to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "sleep" => Ok(Self::Sleep),
            "gate" => Err(DrainByError::Gate),
            _ => Err(DrainByError::Unknown),
        }
    }
}

impl FromStr for ReplaceFirst {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match parse_boolean(text) {
            Ok(true) => Ok(Self::Always),
            Ok(false) => Ok(Self::Never),
            Err(_) => equals_keyword(text, "auto").then_some(Self::Auto).ok_or("it must be auto, true or false"),
        }
    }
}
