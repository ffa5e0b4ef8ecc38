//! The real webhook and controller, connected to the model.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use gracedelete::{
    cluster::{
        Error, Result,
        api::Api,
        cache::Cache,
        events::Event,
        follow::Change,
        lease,
        mirror::NAMESPACED,
        objects::{Kind, Object},
    },
    config::settings::Settings,
    controller::{
        actions::PodReconciler,
        health::{Health, State},
        labeller,
        reconcile::Reconciler,
    },
    deletion::{
        api_results::DryRunResult,
        caller::Verb,
        cost,
        patch::{PodPatch, PodWrite},
        verdict::Verdict,
    },
    injection::protection::{Protection, select_protection},
    model::{
        Time, keys,
        namespace::Namespace,
        pod::{Owner, Pod},
        snapshot::NamespaceSnapshot,
        workload::Workload,
    },
    telemetry::metrics::Metrics,
    webhook::validate::{Subject, Validator},
};
use kube::core::Status;
use tokio::time::{sleep, sleep_until, timeout_at};

use crate::{
    api_server::LATENCY,
    app::App,
    cluster::{Cluster, World, to_duration, to_time},
    patch,
    scenario::{Fault, Ms, SECOND},
};

/// The index of the controller's cache, clock and watches. The two webhooks come first.
pub const CONTROLLER: usize = 2;
/// How long the webhooks keep refusing without a leader.
const HEARTBEAT_TIMEOUT: Ms = lease::HEARTBEAT_TIMEOUT.num_milliseconds();
const CALL_TIMEOUT: Ms = 5 * SECOND;

/// What the replicas keep in memory.
pub struct Installation<'a> {
    pub caches: &'a [Arc<Cache>; 3],
    settings: Settings,
    metrics: &'a Arc<Metrics>,
    /// The latest leader's, which models the Lease.
    health: RefCell<Rc<Health<'a>>>,
}

pub fn create_caches() -> [Arc<Cache>; 3] {
    [Cache::for_webhook(), Cache::for_webhook(), Cache::for_controller()].map(Arc::new)
}

impl<'a> Installation<'a> {
    pub fn new(caches: &'a [Arc<Cache>; 3], settings: Settings, metrics: &'a Arc<Metrics>) -> Self {
        Self { caches, settings, metrics, health: RefCell::new(Rc::new(Health::new(&caches[CONTROLLER]))) }
    }

    /// Fills the caches with the nodes, the namespaces and the Services.
    pub fn fill_caches(&self, cluster: &Cluster) {
        let controller = &self.caches[CONTROLLER];
        let kinds = NAMESPACED.into_iter().chain([Kind::Pod, Kind::Node, Kind::Namespace, Kind::LimitRange]);
        kinds.for_each(|kind| controller.apply(kind, Change::Current(true)));
        controller.set_scope(Some(Default::default()));
        cluster.nodes.iter().for_each(|node| controller.put(Object::Node(node.clone())));
        for app in &cluster.apps {
            let labels = [(keys::ENABLED, "true")].into_iter().collect();
            let namespace = Object::Namespace(Namespace { name: app.namespace.clone(), labels, ..Default::default() });
            for object in app.build_service().map(Object::Service).into_iter().chain([namespace]) {
                self.caches.iter().for_each(|cache| cache.put(object.clone()));
            }
        }
    }

    fn has_working_leader(&self, cluster: &mut Cluster) -> bool {
        let is_failing = self.health.borrow().state() == State::Failing;
        if is_failing {
            cluster.record_outcome("leader failing");
        }
        !is_failing && !cluster.is_heartbeat_expired(cluster.now)
    }

    /// The effect of `mutation::mutate_pod`, without the cost of a JSON patch. The webhook confirms a decision that a
    /// lagging watch could have caused by reading from the API server, so this uses the current objects.
    pub fn mutate_pod(&self, app: &App, pod: &mut Pod) {
        let owners = [&app.id].into_iter().chain(&pod.spec.owner).filter_map(|id| app.build_workload(id));
        let namespace = NamespaceSnapshot {
            workloads: owners.map(|it| (it.id.uid.clone(), it)).collect(),
            services: app.build_service().map(|it| (it.name.clone(), it)).into_iter().collect(),
            ..NamespaceSnapshot::default()
        };
        let pod_settings = self.settings.resolve_overrides(pod, &namespace);
        if let Protection::Delay(delay) = select_protection(pod, &pod_settings, &namespace, &self.settings) {
            delay.apply(Arc::make_mut(&mut pod.spec));
        }
        let annotations = cost::compute_changes(pod, true, &namespace, pod.created);
        let write = PodWrite::Status(PodPatch { annotations, ..PodPatch::from_protected_label(true) });
        patch::apply_write(&write, pod, pod.created);
    }

    /// Never returns. A crash cancels every call, and the next leader knows only what is stored in the cluster.
    pub async fn run_leader(&self, world: &World<'_>) {
        let (api, cache) = (Client::new(world, CONTROLLER), &*self.caches[CONTROLLER]);
        let run_term = async || {
            let health = Rc::new(Health::new(cache));
            self.health.replace(health.clone());
            let pods =
                PodReconciler { api: &api, cache, settings: &self.settings, health: &health, metrics: self.metrics };
            futures::future::join(Reconciler::new(&pods).run(), labeller::run(&api, cache)).await;
        };
        let fault = world.borrow_cluster().scenario.fault.clone();
        if let Some((Fault::NoLeader, span)) = fault {
            let _ = timeout_at(world.to_instant(span.start), run_term()).await;
            world.borrow_cluster().record_outcome("leader crashed");
            let pods: Vec<_> = cache.view().pods().cloned().collect();
            pods.iter().for_each(|pod| cache.set_pending_phase(pod, None));
            sleep_until(world.to_instant(span.end)).await;
        }
        run_term().await;
    }
}

impl Cluster<'_> {
    pub fn is_heartbeat_expired(&self, at: Ms) -> bool {
        let Some((Fault::NoLeader, span)) = &self.scenario.fault else { return false };
        (span.start + HEARTBEAT_TIMEOUT..span.end).contains(&at)
    }
}

pub struct Webhooks<'a, 'w> {
    world: &'a World<'w>,
    installation: &'a Installation<'w>,
    replicas: [Validator<Client<'a, 'w>>; 2],
}

impl<'a, 'w> Webhooks<'a, 'w> {
    pub fn new(world: &'a World<'w>, installation: &'a Installation<'w>) -> Self {
        let replicas = [0, 1].map(|replica| {
            let (cache, settings) = (installation.caches[replica].clone(), installation.settings.clone());
            Validator::new(Client::new(world, replica), cache, settings, false, installation.metrics.clone())
        });
        Self { world, installation, replicas }
    }

    pub async fn validate(&self, replica: usize, subject: &Subject<'_>) -> Verdict {
        let has_leader = self.installation.has_working_leader(&mut self.world.borrow_cluster());
        self.replicas[replica].validate(subject, has_leader).await
    }
}

/// One replica's connection to the API server, and its clock.
struct Client<'a, 'w> {
    world: &'a World<'w>,
    skew: Ms,
}

/// Determines the faults that affect a call.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Status,
    Update,
    Removal,
}

fn build_error(code: u16, message: &str) -> Error {
    Error::Api(Box::new(Status { code, message: message.into(), ..Status::default() }))
}

/// The app and the index of the pod, if it meets `precondition`.
fn locate_pod(cluster: &mut Cluster, name: &str, precondition: impl Fn(&Pod) -> bool) -> Result<(usize, usize)> {
    let (app, index) = cluster.find_pod(name).ok_or_else(|| build_error(404, "not found"))?;
    if !precondition(&cluster.apps[app].pods[index].pod) {
        cluster.record_outcome("conflict");
        return Err(build_error(409, "the object has been modified"));
    }
    Ok((app, index))
}

impl<'a, 'w> Client<'a, 'w> {
    fn new(world: &'a World<'w>, replica: usize) -> Self {
        Self { world, skew: world.borrow_cluster().scenario.skews[replica] }
    }

    async fn send_call<T>(
        &self,
        namespace: &str,
        access: Access,
        serve: impl FnOnce(&mut Cluster) -> Result<T>,
    ) -> Result<T> {
        sleep(to_duration(LATENCY)).await;
        let (result, delay) = {
            let cluster = &mut *self.world.borrow_cluster();
            let app = cluster.apps.iter().position(|app| *app.namespace == *namespace).unwrap();
            match (cluster.scenario.get_fault_at(app, cluster.now), access, cluster.rng.u8(..12)) {
                (Some(Fault::NoPermissions), ..) => {
                    (Err(build_error(403, "pods is forbidden: User \"gracedelete\"")), 0)
                }
                (Some(Fault::WritesDenied), Access::Status | Access::Update, _)
                | (Some(Fault::UpdatesDenied), Access::Update, _) => {
                    trace!(cluster, "a write is denied");
                    cluster.record_outcome("denied write");
                    (Err(build_error(400, "admission webhook \"policy\" denied the request")), 0)
                }
                (Some(Fault::WritesHang), Access::Status | Access::Update | Access::Removal, _)
                | (Some(Fault::ReadsHang), Access::Read, _) => {
                    cluster.last_failed_call_at = cluster.now;
                    (Err(Error::Timeout), CALL_TIMEOUT)
                }
                (Some(Fault::FlakyCalls), _, sample @ ..4) => {
                    trace!(cluster, "a call fails, or its response is lost");
                    if sample < 2 && serve(cluster).is_ok() {
                        cluster.record_outcome("lost response");
                    }
                    cluster.last_failed_call_at = cluster.now;
                    if sample == 0 { (Err(Error::Timeout), CALL_TIMEOUT) } else { (Err(build_error(500, "etcd")), 0) }
                }
                // The watch event may arrive before the response.
                (_, _, sample) => (serve(cluster), if sample == 11 { 10 * LATENCY } else { 0 }),
            }
        };
        if delay > 0 {
            sleep(to_duration(delay)).await;
        }
        result
    }
}

impl Api for Client<'_, '_> {
    fn now(&self) -> Time {
        to_time(self.world.borrow_cluster().now + self.skew)
    }

    async fn pod(&self, namespace: &str, name: &str) -> Result<Option<Pod>> {
        let serve = |cluster: &mut Cluster| {
            Ok(cluster.find_pod(name).map(|(app, index)| cluster.apps[app].pods[index].pod.clone()))
        };
        self.send_call(namespace, Access::Read, serve).await
    }

    async fn workload(&self, namespace: &Arc<str>, owner: &Owner) -> Result<Option<Workload>> {
        let serve = |cluster: &mut Cluster| Ok(cluster.apps.iter().find_map(|app| app.build_workload(owner)));
        self.send_call(namespace, Access::Read, serve).await
    }

    async fn write(&self, pod: &Pod, write: &PodWrite) -> Result<Pod> {
        let (access, now) = (if let PodWrite::Status(_) = write { Access::Status } else { Access::Update }, self.now());
        let serve = |cluster: &mut Cluster| {
            let (app, index) = locate_pod(cluster, &pod.name, |stored| stored.version == pod.version)?;
            cluster.check_write(app, index, write);
            cluster.update_pod(app, index, |pod| patch::apply_write(write, pod, now));
            Ok(cluster.apps[app].pods[index].pod.clone())
        };
        self.send_call(pod.namespace(), access, serve).await
    }

    async fn delete(&self, pod: &Pod) -> Result<()> {
        let serve = |cluster: &mut Cluster| {
            let (app, index) = locate_pod(cluster, &pod.name, |stored| stored.version == pod.version)?;
            cluster.check_own_delete(app, index);
            cluster.terminate_pod(app, index);
            Ok(())
        };
        self.send_call(pod.namespace(), Access::Removal, serve).await
    }

    async fn evict(&self, pod: &Pod) -> Result<()> {
        let serve = |cluster: &mut Cluster| {
            let (app, index) = locate_pod(cluster, &pod.name, |stored| stored.uid == pod.uid)?;
            if cluster.apps[app].pods[index].pod.is_active() {
                if !cluster.charge_eviction(app, index) {
                    return Err(build_error(429, "it would violate the pod's disruption budget"));
                }
                cluster.check_own_eviction(app, index);
                cluster.terminate_pod(app, index);
            }
            Ok(())
        };
        self.send_call(pod.namespace(), Access::Removal, serve).await
    }

    async fn dry_run(&self, pod: &Pod, verb: Verb) -> Result<DryRunResult> {
        let serve = |cluster: &mut Cluster| {
            let (app, index) = locate_pod(cluster, &pod.name, |_| true)?;
            let is_refused = verb == Verb::Evict && cluster.compute_eviction_cost(app, index).is_none();
            Ok(if is_refused { DryRunResult::OverBudget } else { DryRunResult::Accepted })
        };
        self.send_call(pod.namespace(), Access::Removal, serve).await
    }

    async fn publish(&self, _: Event) -> Result<()> {
        Ok(())
    }
}
