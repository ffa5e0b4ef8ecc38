//! The annotations on a pod and on its namespace that override the cluster's settings.

use std::fmt::Display;

use chrono::TimeDelta;

use super::{
    duration,
    settings::{DrainBy, DrainByError, PodSettings, Settings, parse_boolean},
};
use crate::model::{keys, pod::Pod, snapshot::NamespaceSnapshot};

/// The annotations that users set.
const SETTING_KEYS: [&str; 7] = [
    keys::DRAIN_BY,
    keys::DRAIN_DELAY,
    keys::DEADLINE,
    keys::REPLACE_FIRST,
    keys::ADD_STARTUP_PROBE,
    keys::WAIT_FOR,
    keys::NOTIFY,
];
/// The annotations that gracedelete writes.
const STATE_KEYS: [&str; 7] = [
    keys::DETACHED,
    keys::HIDDEN,
    keys::DELETE_TIMESTAMP,
    keys::SLEEP_ADDED,
    keys::SHUTDOWN_RECORD,
    keys::FALLBACK_REASON,
    keys::OWN_DELETION_COST,
];
const MAX_UNKNOWN_KEY_WARNINGS: usize = 3;
const MAX_TYPO_DISTANCE: usize = 3;

/// An annotation of a pod or of its namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Annotation<'a> {
    pub key: &'a str,
    pub value: &'a str,
    pub is_on_namespace: bool,
}

impl Annotation<'_> {
    /// The warning for a value that has no effect.
    pub fn format_ignored(&self, cause: impl Display) -> String {
        format!("{} \"{}\"{} is ignored: {cause}", self.key, escape_excerpt(self.value), self.format_location())
    }

    fn format_location(&self) -> &'static str {
        if self.is_on_namespace { " on the namespace" } else { "" }
    }
}

/// The pod's annotation `key`, or else its namespace's.
pub fn find_annotation<'a>(pod: &'a Pod, namespace: &'a NamespaceSnapshot, key: &str) -> Option<Annotation<'a>> {
    list_annotations(pod, namespace).find(|annotation| annotation.key == key)
}

/// In order of precedence.
fn list_annotations<'a>(pod: &'a Pod, namespace: &'a NamespaceSnapshot) -> impl Iterator<Item = Annotation<'a>> {
    [(&pod.spec.annotations, false), (&namespace.annotations, true)].into_iter().flat_map(
        |(annotations, is_on_namespace)| {
            annotations.iter().map(move |(key, value)| Annotation { key, value, is_on_namespace })
        },
    )
}

impl Settings {
    /// Applies the annotations of the pod and of its namespace. Together they cannot keep the pod longer than
    /// `max_deadline`.
    pub fn resolve_overrides(&self, pod: &Pod, namespace: &NamespaceSnapshot) -> PodSettings {
        let unknown_key_warnings = list_annotations(pod, namespace).filter_map(format_unknown_key);
        let mut resolver =
            Resolver { pod, namespace, warnings: unknown_key_warnings.take(MAX_UNKNOWN_KEY_WARNINGS).collect() };
        let own_deadline = resolver.resolve_duration(keys::DEADLINE, self.max_deadline.max(self.deadline));
        let deadline = own_deadline.unwrap_or(self.deadline);
        let max_drain_delay = (self.max_deadline - deadline).max(self.drain_delay);
        PodSettings {
            drain_delay: resolver.resolve_duration(keys::DRAIN_DELAY, max_drain_delay).unwrap_or(self.drain_delay),
            deadline,
            own_deadline: own_deadline.is_some(),
            drain_by: resolver.resolve_drain_by().unwrap_or(self.drain_by),
            replace_first: resolver.resolve(keys::REPLACE_FIRST, str::parse).unwrap_or(self.replace_first),
            add_startup_probe: resolver
                .resolve(keys::ADD_STARTUP_PROBE, parse_boolean)
                .unwrap_or(self.add_startup_probe),
            warnings: resolver.warnings,
        }
    }
}

struct Resolver<'a> {
    pod: &'a Pod,
    namespace: &'a NamespaceSnapshot,
    warnings: Vec<String>,
}

impl Resolver<'_> {
    /// The first valid value of `key`. Each invalid one before it adds a warning.
    fn resolve<T, E: Display>(&mut self, key: &str, mut parse: impl FnMut(&str) -> Result<T, E>) -> Option<T> {
        list_annotations(self.pod, self.namespace).filter(|annotation| annotation.key == key).find_map(|annotation| {
            parse(annotation.value).map_err(|cause| self.warnings.push(annotation.format_ignored(cause))).ok()
        })
    }

    fn resolve_duration(&mut self, key: &str, max: TimeDelta) -> Option<TimeDelta> {
        let duration = self.resolve(key, duration::parse)?;
        if duration > max {
            self.warnings.push(format!("{key} is cut to {}s by maxDeadline", max.num_seconds()));
        }
        Some(duration.min(max))
    }

    /// Pod templates outlive an upgrade, so `gate` must keep their delay.
    fn resolve_drain_by(&mut self) -> Option<DrainBy> {
        let parse = |text: &str| match text.parse::<DrainBy>() {
            Err(DrainByError::Unknown) => Err(DrainByError::Unknown),
            parsed => Ok(parsed),
        };
        Some(self.resolve(keys::DRAIN_BY, parse)?.unwrap_or_else(|cause| {
            self.warnings.push(format!("{} \"gate\" is treated as sleep: {cause}", keys::DRAIN_BY));
            DrainBy::Sleep
        }))
    }
}

/// The warning for an annotation with our prefix that is not one of our keys.
fn format_unknown_key(annotation: Annotation) -> Option<String> {
    let is_known = SETTING_KEYS.contains(&annotation.key) || STATE_KEYS.contains(&annotation.key);
    let (prefix, name) = annotation.key.split_at_checked(keys::PREFIX.len())?;
    if is_known || !prefix.eq_ignore_ascii_case(keys::PREFIX) {
        return None;
    }
    let name = escape_excerpt(name);
    let lowercase_name = name.to_ascii_lowercase();
    let get_distance = |key: &&str| strsim::damerau_levenshtein(key.trim_start_matches(keys::PREFIX), &lowercase_name);
    let closest_key = SETTING_KEYS.into_iter().min_by_key(get_distance);
    let advice = match closest_key.filter(|key| get_distance(key) <= MAX_TYPO_DISTANCE) {
        _ if lowercase_name == "enabled" => "it must be a label".into(),
        _ if lowercase_name.starts_with("hold") => format!("a hold is {}NAME", keys::HOLD_PREFIX),
        Some(key) => format!("did you mean {key}?"),
        None => "there is no such key".into(),
    };
    Some(format!("the annotation {prefix}{name}{} is ignored: {advice}", annotation.format_location()))
}

/// A user's text, shortened and escaped, so that it stays text in a `Warning` header.
fn escape_excerpt(text: &str) -> String {
    text[..text.floor_char_boundary(24)].escape_default().take(48).collect()
}
