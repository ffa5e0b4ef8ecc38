//! The rights that the chart gives gracedelete's service account. A test holds this list against the chart.

use k8s_openapi::api::authorization::v1::ResourceAttributes;

use crate::cluster::NAME;

/// The objects that a right covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    All,
    /// The cluster-wide object that has our name.
    Named,
    /// The object that has our name, in our namespace.
    Own,
}

#[derive(Clone, Copy, Debug)]
pub struct Right {
    pub reach: Reach,
    pub group: &'static str,
    /// With its subresource, as in `pods/status`.
    pub resource: &'static str,
    pub verb: &'static str,
}

/// A group, its resources and their verbs.
type Rule = (Reach, &'static str, &'static str, &'static str);

const WEBHOOKS: &str = "validatingwebhookconfigurations mutatingwebhookconfigurations";
const IN_BOTH_MODES: [Rule; 4] = [
    (Reach::Own, "", "secrets", "get list watch create patch"),
    (Reach::Own, "coordination.k8s.io", "leases", "get list watch create update"),
    (Reach::Named, "admissionregistration.k8s.io", WEBHOOKS, "get list watch patch"),
    (Reach::All, "", "pods", "get patch"),
];
const STANDALONE: [Rule; 11] = [
    (Reach::Own, "", "configmaps", "get patch"),
    (Reach::All, "", "pods", "list watch delete"),
    (Reach::All, "", "pods/status", "patch"),
    (Reach::All, "", "pods/eviction events", "create"),
    (Reach::All, "", "limitranges nodes services", "list watch"),
    (Reach::All, "", "namespaces replicationcontrollers", "get list watch"),
    (Reach::All, "apps", "replicasets deployments statefulsets daemonsets", "get list watch"),
    (Reach::All, "apps", "replicasets/finalizers deployments/finalizers", "update"),
    (Reach::All, "apps", "replicasets/status", "patch"),
    (Reach::All, "argoproj.io", "rollouts", "get list watch"),
    (Reach::All, "policy", "poddisruptionbudgets", "list watch"),
];

pub fn needed(standalone: bool) -> impl Iterator<Item = Right> {
    let rules = IN_BOTH_MODES.into_iter().chain(STANDALONE.into_iter().filter(move |_| standalone));
    rules.flat_map(|(reach, group, resources, verbs)| {
        let of = move |resource| verbs.split(' ').map(move |verb| Right { reach, group, resource, verb });
        resources.split(' ').flat_map(of)
    })
}

impl Right {
    /// The question for the API server, about the install in `namespace`.
    pub(super) fn attributes(&self, namespace: &str) -> ResourceAttributes {
        let mut parts = self.resource.split('/').map(String::from);
        ResourceAttributes {
            verb: Some(self.verb.into()),
            group: Some(self.group.into()),
            resource: parts.next(),
            subresource: parts.next(),
            namespace: (self.reach == Reach::Own).then(|| namespace.into()),
            name: (self.reach != Reach::All).then(|| NAME.into()),
            ..Default::default()
        }
    }
}
