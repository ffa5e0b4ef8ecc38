//! The nodes that a pod template may be scheduled on.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use serde::Deserialize;

use crate::model::labels::{Labels, Selector};

pub const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
/// The field that `matchFields` tests. It is matched as if it were one more label of the node.
const NAME_FIELD: &str = "metadata.name";

/// `nodeName`, `nodeSelector` and the required node affinity. It deserializes from a pod's spec.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "PodSpec")]
pub struct Placement {
    /// `nodeName` is set, so the pod bypasses the scheduler and starts on a cordoned node too.
    pub has_node_name: bool,
    pub has_hostname_selector: bool,
    /// A node must match one of them. There are none if any node will do.
    terms: Vec<Selector>,
}

impl Placement {
    /// The value that every term requires of the node label `key`.
    pub fn get_required_value(&self, key: &str) -> Option<&str> {
        let mut values = self.terms.iter().map(|term| term.required().find(|(name, _)| *name == key).map(|it| it.1));
        let first = values.next()??;
        values.all(|value| value == Some(first)).then_some(first)
    }

    /// The only node that the pod can run on, if the template names it.
    pub fn get_pinned_node(&self) -> Option<&str> {
        self.get_required_value(NAME_FIELD).or_else(|| self.get_required_value(HOSTNAME_LABEL))
    }

    /// Whether none of `nodes` satisfies the template. Each is a name with its labels.
    pub fn excludes_all<'a>(&self, mut nodes: impl Iterator<Item = (&'a str, &'a Labels)>) -> bool {
        let is_allowed = |(name, labels): (&str, &Labels)| {
            let labels: Labels = labels.iter().chain([(NAME_FIELD, name)]).collect();
            self.terms.is_empty() || self.terms.iter().any(|term| term.matches(&labels))
        };
        !nodes.any(is_allowed)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    node_selector: BTreeMap<String, String>,
    affinity: Affinity,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeAffinity {
    required_during_scheduling_ignored_during_execution: NodeSelector,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Vec<NodeSelectorTerm>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelectorTerm {
    match_expressions: Vec<LabelSelectorRequirement>,
    match_fields: Vec<LabelSelectorRequirement>,
}

impl From<PodSpec> for Placement {
    fn from(PodSpec { node_name, mut node_selector, affinity }: PodSpec) -> Self {
        let mut terms = affinity.node_affinity.required_during_scheduling_ignored_during_execution.node_selector_terms;
        let has_node_name = !node_name.is_empty();
        node_selector.extend(has_node_name.then(|| (NAME_FIELD.to_owned(), node_name)));
        if terms.is_empty() && !node_selector.is_empty() {
            terms.push(NodeSelectorTerm::default());
        }
        let to_selector = |term: NodeSelectorTerm| {
            let mut expressions = [term.match_expressions, term.match_fields].concat();
            // A label selector has no numeric operators, so those expressions count as satisfied.
            expressions.retain(|expression| !matches!(&*expression.operator, "Gt" | "Lt"));
            let match_labels = Some(node_selector.clone());
            Selector::new(LabelSelector { match_labels, match_expressions: Some(expressions) }).unwrap_or_default()
        };
        Self {
            has_node_name,
            has_hostname_selector: node_selector.contains_key(HOSTNAME_LABEL),
            terms: terms.into_iter().map(to_selector).collect(),
        }
    }
}
