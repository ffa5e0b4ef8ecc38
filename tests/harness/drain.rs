//! Nodes that belong to one test, and a drainer.

use serde_json::{Value, json};

use super::{
    app::{App, Pod},
    at_once,
    kubelet::add_node,
    meanwhile, pause,
    world::World,
};

impl World {
    /// A Deployment whose first `replicas` pods run on a node of their own, and that node's path. Later pods are bound
    /// to other nodes. `changes` is merged into the Deployment's spec.
    pub fn deploy_on_own_node(&self, replicas: usize, changes: Value) -> (App<'_>, String) {
        let mut app = self.opted_in();
        add_node(app.api, &app.namespace, "spare");
        app.expose(json!({}));
        self.kubelet.with(&app.namespace, |namespace| namespace.target_node = Some(app.namespace.clone()));
        app.deploy("Deployment", replicas, changes);
        app.settle(replicas);
        self.kubelet.with(&app.namespace, |namespace| namespace.target_node = None);
        app.count_from_here();
        let node_path = format!("/api/v1/nodes/{}", app.namespace);
        (app, node_path)
    }

    /// Sets what `kubectl cordon` and then the node lifecycle controller set.
    pub fn cordon_node(&self, node_path: &str) {
        self.api.patch(node_path, json!({"spec": {"unschedulable": true}}));
        self.set_taint(node_path, Some("node.kubernetes.io/unschedulable"));
    }

    /// Replaces the node's taints with one `NoSchedule` taint, or with none.
    pub fn set_taint(&self, node_path: &str, key: Option<&str>) {
        let taint = key.map(|key| json!({"key": key, "effect": "NoSchedule", "timeAdded": chrono::Utc::now()}));
        self.api.patch(node_path, json!({"spec": {"taints": Vec::from_iter(taint)}}));
        self.wait_for_watches();
    }
}

/// Evicts each of `pods` concurrently until that is accepted, as `kubectl drain` does, and gives up when `main` returns.
pub fn run_drainer_during<R>(pods: &[Pod], main: impl FnOnce() -> R) -> R {
    let mut remaining: Vec<_> = pods.iter().collect();
    let evict_remaining = || {
        let mut codes = at_once(&remaining, |pod| pod.evict().code).into_iter();
        assert!(codes.clone().all(|code| [201, 404, 429].contains(&code)), "unexpected eviction status in {codes:?}");
        remaining.retain(|_| codes.next() == Some(429));
        pause(0.5);
    };
    meanwhile(evict_remaining, main).1
}
