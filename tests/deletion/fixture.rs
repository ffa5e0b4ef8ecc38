//! A snapshot with one Deployment behind a Service, whose first pod someone has asked to evict.

use std::sync::Arc;

use chrono::TimeDelta;
use gracedelete::{
    cli::flags,
    deletion::{
        api_results::{ApiResults, DryRunResult},
        context::{ReconcileContext, RequeueTimer},
    },
    model::{
        Time,
        budget::{Budget, Limit},
        container::Container,
        hook::PreStop,
        keys,
        labels::{Labels, Selector},
        node::Node,
        pod::{Condition, Owner, OwnerKind, Pod, PodPhase, Record, Spec},
        record::{Client, DeletionRecord, Phase, Startup},
        service::Service,
        snapshot::{ClusterSnapshot, NamespaceSnapshot},
        workload::{Amount, RollingUpdate, Strategy, Workload},
    },
};

pub const NAMESPACE: &str = "shop";
pub const KARPENTER: &str = "system:serviceaccount:kube-system:karpenter";
pub const NOW: Time = Time::from_timestamp_secs(1_800_000_000).unwrap();

/// A row of a table: its name, the change to the fixture, and the expected result.
pub type Case<T> = (&'static str, fn(&mut Fixture), T);

pub struct Fixture {
    pub snapshot: ClusterSnapshot,
    pub results: ApiResults,
}

pub fn add_seconds(seconds: i64) -> Time {
    NOW + TimeDelta::seconds(seconds)
}

/// Runs `evaluate` on a Deployment with `replicas` pods after each row's change.
#[track_caller]
pub fn check_table<T: PartialEq<E> + std::fmt::Debug, E: std::fmt::Debug>(
    replicas: u32,
    evaluate: impl Fn(&Fixture) -> T,
    prepare: fn(&mut Fixture),
    cases: &[Case<E>],
) {
    for (name, change, expected) in cases {
        let mut fixture = Fixture::new(replicas);
        prepare(&mut fixture);
        change(&mut fixture);
        assert_eq!(evaluate(&fixture), *expected, "{name}");
    }
}

fn build_owner(kind: OwnerKind, name: &str) -> Owner {
    Owner { kind, name: name.into(), uid: name.into() }
}

fn build_labels() -> Labels {
    [("app", "web"), (keys::PROTECTED, "true")].into_iter().collect()
}

impl Fixture {
    fn new(replicas: u32) -> Self {
        let snapshot = ClusterSnapshot { scope: Some(Selector::default()), ..Default::default() };
        let results = ApiResults { dry_run: Some((NOW, DryRunResult::Accepted)), ..Default::default() };
        let mut fixture = Self { snapshot, results };
        let update = RollingUpdate {
            max_surge: Amount::Pods(2),
            max_unavailable: 0,
            min_ready: TimeDelta::zero(),
            progress_deadline: TimeDelta::seconds(600),
        };
        let deployment = Workload {
            namespace: NAMESPACE.into(),
            id: build_owner(OwnerKind::Deployment, "web"),
            controller: None,
            deleting: false,
            replicas,
            template: build_labels(),
            strategy: Strategy::RollingUpdate(Box::new(update)),
            paused: false,
            revision: 1,
            replica_failure: None,
        };
        let service = Service { selector: Some(Selector::default()), ..Service::default() };
        let namespace = fixture.edit_namespace();
        namespace.labels = Some([(keys::ENABLED, "true")].into_iter().collect());
        namespace.workloads.insert("web".into(), deployment);
        namespace.services.insert("web".into(), service);
        fixture.add_replica_set(1, replicas);
        (0..replicas).for_each(|_| fixture.add_pod(None));
        fixture.snapshot.nodes.insert("node".into(), Node::default());
        fixture.set_phase(0, Phase::Requested);
        fixture
    }

    pub fn edit_namespace(&mut self) -> &mut NamespaceSnapshot {
        self.snapshot.namespace_mut(&NAMESPACE.into())
    }

    pub fn edit_workload(&mut self, name: &str) -> &mut Workload {
        self.edit_namespace().workloads.get_mut(name).unwrap()
    }

    pub fn edit_rolling_update(&mut self) -> &mut RollingUpdate {
        let Strategy::RollingUpdate(update) = &mut self.edit_workload("web").strategy else { unreachable!() };
        update
    }

    pub fn edit_node(&mut self) -> &mut Node {
        self.snapshot.nodes.get_mut("node").unwrap()
    }

    pub fn edit_budget(&mut self) -> &mut Budget {
        self.edit_namespace().budgets.get_mut("web").unwrap()
    }

    pub fn edit_pod(&mut self, index: usize) -> &mut Pod {
        Arc::make_mut(self.edit_namespace().pods.values_mut().nth(index).unwrap())
    }

    pub fn edit_spec(&mut self, index: usize) -> &mut Spec {
        Arc::make_mut(&mut self.edit_pod(index).spec)
    }

    pub fn edit_record(&mut self) -> &mut DeletionRecord {
        let Record::Request(record) = &mut self.edit_pod(0).record else { unreachable!() };
        record
    }

    pub fn get_pod(&self) -> &Pod {
        self.snapshot.namespace(NAMESPACE).pods.values().next().unwrap()
    }

    pub fn add_replica_set(&mut self, revision: u32, replicas: u32) {
        let deployment = self.edit_workload("web").clone();
        let set = Workload {
            id: build_owner(OwnerKind::ReplicaSet, &format!("web-{revision}")),
            controller: Some(deployment.id.clone()),
            template: Labels::default(),
            strategy: Strategy::InPlace,
            replicas,
            revision,
            ..deployment
        };
        self.edit_namespace().workloads.insert(set.id.uid.clone(), set);
    }

    /// Adds a pod of the first ReplicaSet that took 10 s to become Ready, or one that is in the state `startup`.
    pub fn add_pod(&mut self, startup: Option<Startup>) {
        let name = format!("web-1-{}", self.edit_namespace().pods.len());
        let spec = Spec {
            namespace: NAMESPACE.into(),
            generate_name: "web-1-".into(),
            owner: Some(build_owner(OwnerKind::ReplicaSet, "web-1")),
            containers: vec![Container { pre_stop: Some(PreStop::Sleep { seconds: 15 }), ..Container::default() }],
            ..Spec::default()
        };
        self.edit_namespace().put_pod(Pod {
            name: name.as_str().into(),
            uid: name.into(),
            created: add_seconds(-1000),
            node: "node".into(),
            labels: build_labels(),
            spec: Arc::new(spec),
            phase: PodPhase::Running,
            ready: Some(Condition { is_true: startup.is_none(), since: Some(add_seconds(-990)) }),
            startup_failure: startup.map(Box::new),
            ..Pod::default()
        });
    }

    pub fn add_budget(&mut self, limit: Limit, allowed: i32) {
        let replicas = self.edit_workload("web").replicas;
        let mut budget = Budget {
            namespace: NAMESPACE.into(),
            name: "web".into(),
            version: 1,
            selector: Some(Selector::default()),
            limit,
            always_allows_unready: false,
            stale: false,
            allowed,
            healthy: 0,
            desired: 0,
            admitted_evictions: 0,
        };
        budget.desired = budget.compute_desired_healthy(replicas) as i32;
        budget.healthy = budget.desired + allowed;
        self.edit_namespace().budgets.insert("web".into(), budget);
    }

    /// Records an eviction of the pod at `index` that has just been requested.
    pub fn set_phase(&mut self, index: usize, phase: Phase) {
        let record = DeletionRecord::new("admin", TimeDelta::seconds(75), NOW);
        self.edit_pod(index).record =
            Record::Request(Box::new(DeletionRecord { client: Some(Client::Evict), phase, ..record }));
    }

    pub fn annotate_pod(&mut self, index: usize, key: &str, value: &str) {
        self.edit_spec(index).annotations.push((key.into(), value.into()));
    }

    pub fn hold_pod(&mut self, index: usize) {
        self.edit_spec(index).holds.push("hold.gracedelete.io/backup".into());
    }

    pub fn detach_pod(&mut self, index: usize) {
        let uid = self.edit_pod(index).uid.clone();
        self.annotate_pod(index, keys::DETACHED, &uid);
        let spec = self.edit_spec(index);
        spec.other_owners.extend(spec.owner.replace(build_owner(OwnerKind::Deployment, "web")));
    }

    /// Calls `evaluate` with the context of the first pod.
    pub fn evaluate<T>(&self, evaluate: impl FnOnce(&ReconcileContext) -> T) -> T {
        let (pod, snapshot, settings) = (self.get_pod(), &self.snapshot, &flags::Service::defaults().policy());
        let (namespace, timer) = (snapshot.namespace(NAMESPACE), &RequeueTimer::new(NOW));
        let pod_settings = &settings.resolve_overrides(pod, namespace);
        evaluate(&ReconcileContext { pod, namespace, snapshot, pod_settings, settings, timer })
    }
}
