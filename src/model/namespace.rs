//! The fields of a Namespace that opt its pods in and override their settings.

use std::sync::Arc;

use super::labels::Labels;

/// It deserializes from the API's JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Namespace {
    pub name: Arc<str>,
    pub labels: Labels,
    /// Only those that start with `gracedelete.io/`.
    pub annotations: Vec<(String, String)>,
}
