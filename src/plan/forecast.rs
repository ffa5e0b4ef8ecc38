//! What a pod gets once it has opted in, and what a request for it waits for.

use std::sync::Arc;

use super::{
    input::{PlanInput, ResourceKind, Template},
    inventory::{Inventory, WorkloadGroup},
    resource_defaults::compute_pod_resources,
};
use crate::{
    config::{
        opt_in,
        settings::{PodSettings, Settings},
    },
    deletion::{
        caller::Verb,
        headroom::{self, DisruptionHeadroom},
        replacement::{self, Requirement},
        surge::{self, SurgeCandidate},
    },
    injection::{
        mutation::mutate_pod,
        protection::Protection,
        record::restore_original,
        startup_probe::{StartupProbe, list_missing_startup_probes},
    },
    model::{
        Time, keys,
        pod::{Condition, Owner, OwnerKind, Pod, PodPhase, Record},
        snapshot::NamespaceSnapshot,
        workload::{Strategy, Workload},
    },
};

/// Labels that a controller adds to its pods, and that Services select on.
const REVISION_LABELS: [&str; 3] = [keys::TEMPLATE_HASH, keys::REVISION_HASH, "rollouts-pod-template-hash"];

/// The inputs of every forecast in one namespace.
#[derive(Clone, Copy)]
pub struct PlanContext<'a> {
    pub input: &'a PlanInput,
    pub inventory: &'a Inventory<'a>,
    pub settings: &'a Settings,
    pub now: Time,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    Replacement,
    /// The budget refuses even when every replica is healthy.
    Budget,
    Holds(Vec<String>),
}

/// One pod, with everything that the rules read about it.
pub struct Forecast {
    pub pod: Pod,
    pub pod_settings: PodSettings,
    pub namespace: NamespaceSnapshot,
    /// `None` for a pod that stays excluded even if its namespace opts in.
    pub protection: Option<Protection>,
    /// The pod's `terminationGracePeriodSeconds` after the mutation.
    pub grace_seconds: i64,
    pub headroom: DisruptionHeadroom,
}

/// Calls `visit` for each workload, in the order of namespaces and names.
pub fn visit_workloads(
    input: &PlanInput,
    settings: &Settings,
    now: Time,
    mut visit: impl FnMut(&WorkloadGroup, PlanContext),
) {
    let mut names: Vec<_> = input.snapshot.namespaces.keys().collect();
    names.sort();
    for name in names {
        let inventory = Inventory::new(input, name);
        let context = PlanContext { input, inventory: &inventory, settings, now };
        inventory.list_groups().iter().for_each(|group| visit(group, context));
    }
}

impl Forecast {
    pub fn for_running_pod(pod: &Pod, group: &WorkloadGroup, context: PlanContext) -> Self {
        Self::new(pod.clone(), context.inventory.build_snapshot(pod, group), context)
    }

    /// For the workload's next pod, once that is Ready. Without a template, its newest pod is the model.
    pub fn for_next_pod(group: &WorkloadGroup, context: PlanContext) -> Option<Self> {
        let mut pod = match group.template {
            Some(template) => instantiate_template(template, group, context.input.snapshot.namespace(group.namespace)),
            None => restore_original(group.get_newest_pod()?).pod.into_owned(),
        };
        (pod.phase, pod.crashed, pod.record) = (PodPhase::Running, false, Record::None);
        pod.ready = Some(Condition { is_true: true, since: None });
        let mut namespace = context.inventory.build_snapshot(&pod, group);
        if let Some(mut workload) = group.workload.filter(|_| group.template.is_some()).cloned() {
            if workload.replicas == 0 && workload.id.kind != OwnerKind::DaemonSet {
                set_replicas(&mut workload, 1);
            }
            if let Some(id) = pod.spec.owner.clone().filter(|_| workload.id.kind.has_replica_sets()) {
                let controller = Some(workload.id.clone());
                let replica_set = Workload { id, controller, template: Default::default(), ..workload.clone() };
                namespace.workloads.insert(replica_set.id.uid.clone(), replica_set);
            }
            namespace.workloads.insert(workload.id.uid.clone(), workload);
        }
        Some(Self::new(pod, namespace, context))
    }

    fn new(pod: Pod, namespace: NamespaceSnapshot, context: PlanContext) -> Self {
        let PlanContext { input, inventory, settings, .. } = context;
        let namespace_labels = input.snapshot.namespace(pod.namespace()).labels.as_ref();
        let is_exempt =
            input.snapshot.scope.as_ref().zip(namespace_labels).is_some_and(|(scope, labels)| !scope.matches(labels));
        let mutation = if is_exempt { Default::default() } else { mutate_pod(&pod, &namespace, settings, String::new) };
        let patched_grace_seconds = mutation.operations.iter().find_map(|operation| match operation {
            json_patch::PatchOperation::Add(add) if add.path == "/spec/terminationGracePeriodSeconds" => {
                add.value.as_i64()
            }
            _ => None,
        });
        let headroom = match namespace.find_workload(&pod).filter(|workload| workload.replicas > 0) {
            Some(workload) => headroom::compute_headroom(&pod, workload, &namespace),
            None => headroom::compute_headroom(&pod, &inventory.build_implicit_workload(&pod), &namespace),
        };
        Self {
            pod_settings: settings.resolve_overrides(&pod, &namespace),
            protection: mutation.protection,
            grace_seconds: patched_grace_seconds.unwrap_or_else(|| pod.spec.get_grace_seconds()),
            headroom,
            namespace,
            pod,
        }
    }

    pub fn is_opted_in(&self, context: PlanContext) -> bool {
        opt_in::is_opted_in(&self.pod, &context.input.snapshot).unwrap_or(self.pod.is_protected())
    }

    /// How many other pods must be available before this one is deleted.
    pub fn find_requirement(&self, verb: Verb) -> Option<Requirement<'_>> {
        replacement::find_requirement(&self.pod, verb, &self.pod_settings, &self.namespace)
            .filter(|_| self.protection.is_some() && self.pod.is_ready())
    }

    pub fn find_surge_candidate(&self) -> Option<SurgeCandidate<'_>> {
        surge::find_candidate(&self.pod, &self.pod_settings, &self.namespace).filter(|_| self.protection.is_some())
    }

    /// How many replacements a drain starts at once to make room in the pod's budget.
    pub fn count_surge_replacements(&self) -> u32 {
        let drops_requests = matches!(self.protection, Some(Protection::None(_)))
            && surge::drops_requests_on_deletion(&self.pod, &self.pod_settings, &self.namespace);
        self.find_surge_candidate().map_or(0, |candidate| {
            if candidate.allows_parallel_surge(&self.namespace) && !drops_requests {
                candidate.get_max_surge().min(candidate.workload.replicas)
            } else {
                (self.headroom == DisruptionHeadroom::WithSurge).into()
            }
        })
    }

    /// Whether its budget refuses even when every replica is healthy, and no replacement can change that.
    pub fn is_never_evicted(&self) -> bool {
        matches!(self.headroom, DisruptionHeadroom::Never | DisruptionHeadroom::WithSurge)
            && self.find_surge_candidate().is_none()
    }

    pub fn list_holds(&self) -> &[String] {
        if self.protection.is_some() { &self.pod.spec.holds } else { &[] }
    }

    /// What a request for this pod alone waits for while all replicas are healthy, in the order of the phases.
    pub fn list_waits(&self, verb: Verb) -> Vec<Wait> {
        let is_blocked = verb == Verb::Evict && self.is_never_evicted();
        let needs_surge = verb == Verb::Evict && self.headroom == DisruptionHeadroom::WithSurge && !is_blocked;
        let lacks_siblings = self.find_requirement(verb).is_some_and(|it| it.pod_count >= it.workload.replicas);
        let waits = [
            (needs_surge || lacks_siblings).then_some(Wait::Replacement),
            is_blocked.then_some(Wait::Budget),
            (!self.list_holds().is_empty()).then(|| Wait::Holds(self.list_holds().to_vec())),
        ];
        waits.into_iter().flatten().collect()
    }

    /// The startup probes that `addStartupProbe` adds, or would add.
    pub fn list_missing_probes(&self) -> Vec<StartupProbe> {
        self.protection.as_ref().map(|_| list_missing_startup_probes(&self.pod, &self.namespace)).unwrap_or_default()
    }

    pub fn list_budget_names(&self) -> Vec<String> {
        self.namespace.budgets.keys().map(ToString::to_string).collect()
    }
}

pub fn set_replicas(workload: &mut Workload, replicas: u32) {
    workload.replicas = replicas;
    if let Strategy::StatefulSet(set) = &mut workload.strategy {
        set.ordinals.end = set.ordinals.start.saturating_add(replicas);
    }
}

/// The pod that the workload's controller would submit.
fn instantiate_template(template: &Template, group: &WorkloadGroup, namespace: &NamespaceSnapshot) -> Pod {
    let Template { kind, id, .. } = template;
    let first_ordinal = match group.workload.map(|workload| &workload.strategy) {
        Some(Strategy::StatefulSet(set)) => set.ordinals.start,
        _ => 0,
    }
    .to_string();
    let name = format!("{}-{first_ordinal}", id.name);
    let build_child = |kind| Owner { kind, name: id.name.clone(), uid: format!("{}/next", id.uid).into() };
    let (owner, controller_labels) = match kind {
        ResourceKind::Deployment | ResourceKind::Rollout => (build_child(OwnerKind::ReplicaSet), Vec::new()),
        ResourceKind::CronJob => (build_child(OwnerKind::Job), Vec::new()),
        ResourceKind::Job => (id.clone(), vec![("job-name", &*id.name), ("batch.kubernetes.io/job-name", &id.name)]),
        ResourceKind::StatefulSet => (
            id.clone(),
            vec![("statefulset.kubernetes.io/pod-name", &*name), ("apps.kubernetes.io/pod-index", &first_ordinal)],
        ),
        _ => (id.clone(), Vec::new()),
    };
    let newest_labels = group.get_newest_pod().into_iter().flat_map(|pod| pod.labels.iter());
    let revision_labels = newest_labels.filter(|(key, _)| REVISION_LABELS.contains(key));
    let added_labels = revision_labels.chain(controller_labels).filter(|(key, _)| template.pod.label(key).is_none());
    let labels = template.pod.labels.iter().chain(added_labels).collect();

    let mut pod = Pod { name: name.as_str().into(), labels, ..template.pod.clone() };
    let spec = Arc::make_mut(&mut pod.spec);
    spec.namespace = group.namespace.clone();
    spec.generate_name = format!("{}-", owner.name);
    spec.owner = Some(owner);
    spec.resources =
        compute_pod_resources(spec.resources.pod_level, &template.container_resources, namespace.limit_ranges.values());
    pod
}
